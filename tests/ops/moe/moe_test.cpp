#include <bit>
#include <cmath>

#include "tests/ops/moe/moe_testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("moe: a case worked by hand, which the reference matches") {
  // Expert 1 takes x = (1, 2) to relu(3, -1)^2 = (9, 0), and then to (9, 18). It is named twice.
  MoeCase layer(tensor({1, -1, 1}).reshape({1, 3}), {.activation = ExpertActivation::squared_relu}, device);
  layer.inputs = {floats({1, 2}, {1, 2}, device), floats({0.5, 7, 1.5}, {1, 3}, device),
                  floats({5, 5, 5, 5, 1, 1, 1, -1}, {2, 2, 2}, device),
                  floats({5, 5, 5, 5, 1, 3, 2, 4}, {2, 2, 2}, device), floats({100, 200}, {1, 2}, device)};
  layer.dy = floats({1, -2}, {1, 2}, device);
  for (const Tensors& results : {layer.results(), layer.reference_results()}) {
    expect_values(results[kY], {118, 236});
    expect_values(results[kX], {-36, -36});
    expect_values(results[kWeights], {-27, 0, -27});
    expect_values(results[kGateUp], {0, 0, 0, 0, -36, -72, 0, 0});
    expect_values(results[kDown], {0, 0, 0, 0, 18, 0, -36, 0});
    expect_values(results[kResidual], {1, -2});
  }
}

// The gate's rows come first.
CPU_TEST("moe: the reference is the formula, as the small ops and their gradients give it") {
  for (const ExpertActivation activation : kExpertActivations) {
    const MoeCase layer(any_experts(9, 3, 4),
                        {.width = 5, .hidden = 3, .dtype = f64, .activation = activation}, device);
    const Tensors in = layer.leaves();
    Tensor y = in[kResidual];
    for (int64_t expert = 0; expert < 4; ++expert) {
      const Tensor projected = linear(in[kX], in[kGateUp].select(0, expert));
      const Tensor first = projected.slice(1, 0, 3);
      const Tensor hidden = activation == ExpertActivation::squared_relu
                                ? square(relu(first))
                                : (activation == ExpertActivation::swiglu ? silu(first) : gelu(first)) *
                                      projected.slice(1, 3, 6);
      const Tensor share = sum(where(layer.experts == static_cast<double>(expert), in[kWeights], 0), 1, true);
      y = y + share * linear(hidden, in[kDown].select(0, expert));
    }
    y.backward(layer.dy);
    const Tensors results = layer.reference_results();
    expect_rounded(results[kY], y);
    for (size_t i = 0; i < in.size(); ++i) expect_rounded(results[i], in[i].grad());
  }
}

DEVICE_TEST("moe: any shapes, strides, float types and index forms are as the reference") {
  for_each_seed(60, [&] {
    const MoeSpec spec{.experts = any_of(std::array{1, 3, 9}),
                       .width = any_of(std::array{1, 7, 8, 24, 72}),
                       .hidden = any_of(std::array{1, 5, 8, 16, 40}),
                       .dtype = any_of(kFloats),
                       .activation = any_of(kExpertActivations),
                       .has_residual = any_bool()};
    const int64_t tokens = any_of(std::array{1, 2, 8, 37, 70});
    MoeCase layer(any_experts(tokens, any_between(1, 4), spec.experts), spec, device);
    layer = layer.changed(any_layout);
    layer.experts = any_index_form(layer.experts, device);
    expect_moe_like_reference(layer);
  });
}

DEVICE_TEST("moe: each input by itself may be misaligned, strided or expanded") {
  const auto misaligned = [](const Tensor& values) {
    return zeros({values.numel() + 1}, values.options()).slice(0, 1).reshape(values.shape()).copy_(values);
  };
  const auto padded = [](const Tensor& values) {
    return cat({values, values * kNan}, -1).slice(-1, 0, values.size(-1));
  };
  const auto expanded = [](const Tensor& values) { return values.slice(0, 0, 1).expand(values.shape()); };
  const MoeCase dense(any_experts(20, 2, 4), {}, device);
  for (const auto& change : std::array<Tensor (*)(const Tensor&), 3>{misaligned, padded, expanded}) {
    for (size_t i = kX; i <= kY; ++i) {
      INFO("input ", i);
      MoeCase layer = dense;
      Tensor& input = i == kY ? layer.dy : layer.inputs[i];
      input = change(input);
      expect_moe_like_reference(layer);
    }
  }
  MoeCase layer = dense;
  layer.experts = integers({2, 0}, device).expand({20, 2});
  layer.dy = ones({}, dense.dy.options()).expand(dense.dy.shape());
  expect_moe_like_reference(layer);
}

DEVICE_TEST("moe: either matrix may be a transposed view, even where it is square") {
  for (const DType dtype : {bf16, f32}) {
    for (const ExpertActivation activation : kExpertActivations) {
      for (const int64_t hidden : {8, 16, 40}) {
        const MoeCase layer(any_experts(30, 2, 4),
                            {.hidden = hidden, .dtype = dtype, .activation = activation}, device);
        expect_moe_like_reference(layer.transposed(kGateUp));
        expect_moe_like_reference(layer.transposed(kDown));
        expect_moe_like_reference(layer.transposed(kGateUp).transposed(kDown));
      }
    }
  }
}

DEVICE_TEST("moe: a hidden layer wider than the activation takes at once") {
  for (const ExpertActivation activation : kExpertActivations) {
    expect_moe_like_reference(
        {any_experts(5, 2, 4), {.width = 8, .hidden = 523, .dtype = f32, .activation = activation}, device});
  }
}

DEVICE_TEST("moe: decoding 1 to 64 tokens under NoGrad") {
  const NoGrad no_grad;
  for (const DType dtype : kFloats) {
    for (const int64_t tokens : {1, 2, 8, 9, 64}) {
      const MoeSpec spec{.experts = 6,
                         .width = any_of(std::array{72, 136}),
                         .hidden = any_of(std::array{24, 72}),
                         .dtype = dtype,
                         .activation = any_of(kExpertActivations),
                         .has_residual = any_bool()};
      const MoeCase layer(any_experts(tokens, 3, 6), spec, device);
      const Tensors expected = layer.reference_results();
      for (const MoeCase& form : {layer, layer.transposed(kGateUp).transposed(kDown)}) {
        with_each_kernel_choice([&] {
          Tensors results(kY + 1);
          results[kY] = form(form.leaves());
          CHECK_FALSE(results[kY].requires_grad());
          expect_near_results(results, expected, dtype);
        });
      }
    }
  }
}

DEVICE_TEST("moe: weights may be f32 beside 16-bit data, and are not rounded") {
  for (const DType dtype : {bf16, f16}) {
    MoeCase layer(any_experts(30, 2, 4), {.dtype = dtype}, device);
    layer.inputs[kWeights] = normal({30, 2}, device);
    expect_moe_like_reference(layer);
    CHECK(layer.results()[kWeights].dtype() == f32);

    // Rounding the weights first would give 0.
    const Tensor x = ones({1, 8}, layer.dy.options());
    const Tensor matrix = ones({1, 8, 8}, x.options()) / 8;
    with_each_kernel_choice([&] {
      expect_exact(moe(x, zeros({1, 2}, {.dtype = i32}), floats({4097, -4096}, {1, 2}, device), matrix,
                       matrix, {.activation = ExpertActivation::squared_relu}),
                   x);
    });
  }
}

DEVICE_TEST("moe: any subset of the inputs may be tracked") {
  for (const DType dtype : {bf16, f32}) {
    for (const ExpertActivation activation : {ExpertActivation::swiglu, ExpertActivation::squared_relu}) {
      const MoeCase layer(any_experts(20, 2, 4), {.dtype = dtype, .activation = activation}, device);
      const Tensors expected = layer.reference_results();
      // Every subset of the first four, and then the residual alone.
      for (unsigned subset = 1; subset <= 1U << kResidual; ++subset) {
        CAPTURE(subset);
        with_each_kernel_choice([&] {
          Tensors in = layer.leaves();
          for (size_t i = 0; i < in.size(); ++i) in[i].set_requires_grad(((subset >> i) & 1U) != 0);
          expect_near_results(layer.results(in), expected, dtype);
        });
      }
    }
  }
}

DEVICE_TEST("moe: a 16-bit matrix may have its gradient in f32, unrounded") {
  for (const DType dtype : {bf16, f16}) {
    const MoeCase dense(any_experts(40, 2, 3), {.dtype = dtype}, device);
    const Tensors expected = dense.reference_results();
    for (const MoeCase& layer : {dense, dense.transposed(kGateUp).transposed(kDown)}) {
      for (const std::vector<MoeTensor>& widened :
           {std::vector{kGateUp}, {kDown}, {kX, kWeights, kGateUp, kDown}}) {
        with_each_kernel_choice([&] {
          Tensors in = layer.leaves();
          for (const MoeTensor input : widened) in[input].set_grad_dtype(f32);
          const Tensors results = layer.results(in);
          expect_near_results(results, expected, dtype);
          for (const MoeTensor input : widened) CHECK(results[input].dtype() == f32);
          CHECK(error_ratio(results[widened.back()].to(dtype), results[widened.back()]) > 0);
        });
      }
    }
  }
}

// As in a model: x is the residual too, the matrices are stored transposed, and gradients add up.
DEVICE_TEST("moe: gradients add to those of other uses and of earlier passes") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    MoeCase layer = given;
    layer.inputs[kResidual] = layer.inputs[kX];
    Tensors expected = layer.reference_results();
    expected[kX] = expected[kX] + layer.dy.to(Device::cpu()).to(f64);
    const Tensor x = leaf(layer.inputs[kX]);
    const Tensor weights = leaf(layer.inputs[kWeights]);
    const Tensor gate_up = leaf(layer.inputs[kGateUp].transpose(1, 2).contiguous());
    const Tensor down = leaf(layer.inputs[kDown].transpose(1, 2).contiguous());
    const auto call = [&] { return layer({x, weights, gate_up.transpose(1, 2), down.transpose(1, 2), x}); };
    (call() + call()).backward(layer.dy);
    call().backward(layer.dy * 2);
    expect_near_results({x.grad() / 4, weights.grad() / 4, gate_up.grad().transpose(1, 2) / 4,
                         down.grad().transpose(1, 2) / 4},
                        expected, x.dtype());
  });
}

DEVICE_TEST("moe: the same bits again, with the tape retained, and checkpointed") {
  for_each_small_moe(device, [&](const MoeCase& layer) {
    const MoeCase before = layer.changed([](const Tensor& values) { return values.clone(); });
    const Tensors expected = layer.results();
    expect_same_results(layer.results(), expected);

    Tensors in = layer.leaves();
    const auto expect_backward = [&](const Tensor& y, bool retain_tape) {
      y.backward(layer.dy, {.retain_tape = retain_tape});
      expect_same_results({in[0].grad(), in[1].grad(), in[2].grad(), in[3].grad(), in[4].grad(), y},
                          expected);
      for (Tensor& input : in) input.clear_grad();
    };
    for (const Tensor& y : {layer(in), checkpoint(Function(layer), in)}) {
      for (const bool retain_tape : {true, true, false}) expect_backward(y, retain_tape);
    }
    expect_same_results(layer.inputs, before.inputs);
    expect_same_bits(layer.dy, before.dy);
  });
}

// A capture refuses any wait for the device.
DEVICE_TEST("moe: a captured step follows the experts of each call") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    Tensors in = given.leaves();
    const auto expect_gradients = [&](const Tensor& y, const MoeCase& layer) {
      expect_same_results({in[0].grad(), in[1].grad(), in[2].grad(), in[3].grad(), in[4].grad(), y},
                          layer.results());
      for (Tensor& input : in) input.clear_grad();
    };
    const Function step = capture(device, Function([&](const Tensors& experts) {
                                    MoeCase layer = given;
                                    layer.experts = experts[0];
                                    const Tensor y = layer(in);
                                    y.backward(layer.dy);
                                    return y;
                                  }));
    for (const int64_t used : {2, 4, 0}) {
      MoeCase layer = given;
      layer.experts = any_experts(given.experts.size(0), 2, used).to(device);
      expect_gradients(step({layer.experts}), layer);
    }

    // Each replay needs what a forward pass from outside the graph saved.
    const Tensor y = given(in);
    const MultiFunction backward = capture(device, MultiFunction([&](const Tensors& /*inputs*/) {
                                             y.backward(given.dy, {.retain_tape = true});
                                             return Tensors{};
                                           }));
    for (int replay = 0; replay < 2; ++replay) {
      backward({});
      expect_gradients(y, given);
    }
  });
}

GPU_TEST("moe: a captured backward that frees the tape can be replayed too") {
  for_each_small_moe(device, [&](const MoeCase& layer) {
    Tensors in = layer.leaves();
    const Tensor y = layer(in);
    const MultiFunction backward = capture(device, MultiFunction([&](const Tensors& /*inputs*/) {
                                             y.backward(layer.dy);
                                             return Tensors{};
                                           }));
    for (int replay = 0; replay < 3; ++replay) {
      backward({});
      expect_same_bits(in[kX].grad(), layer.results()[kX]);
      for (Tensor& input : in) input.clear_grad();
    }
  });
}

DEVICE_TEST("moe: keeps nothing of size tokens x choices x width for backward") {
  constexpr int64_t kTokens = 128;
  constexpr int64_t kChoices = 8;
  constexpr int64_t kWidth = 256;
  for (const DType dtype : {bf16, f32}) {
    const MoeCase layer(any_experts(kTokens, kChoices, 4), {.width = kWidth, .dtype = dtype}, device);
    const size_t gathered_bytes = kTokens * kChoices * kWidth * element_size(dtype);
    with_each_kernel_choice([&] {
      layer.results();  // Any workspace that lasts is made here.
      const size_t before = memory_stats(device).live_bytes;
      const Tensor y = layer(layer.leaves());
      // y itself is an eighth, and the pre-activation a sixteenth.
      CHECK(memory_stats(device).live_bytes - before < gathered_bytes / 3);
    });
  }
}

DEVICE_TEST("moe: backward refuses an input that was written to since") {
  for (const MoeTensor written : {kX, kWeights, kGateUp, kDown}) {
    MoeCase layer(any_experts(5, 2, 4), {}, device);
    const Tensor y = layer(layer.leaves());
    layer.inputs[written].fill_(1);
    EXPECT_ERROR(y.backward(layer.dy), "moe");
  }
}

DEVICE_TEST("moe: an expert outside -1 to E - 1 is refused") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    for (const int64_t id : {int64_t{4}, int64_t{-2}, int64_t{1} << 32}) {
      MoeCase layer = given;
      layer.experts = given.experts.clone();
      layer.experts.select(0, 3).select(0, 1).fill_(static_cast<double>(id));
      const std::string cause = "but the one at position 7 is " + printed(id);
      EXPECT_FAULT(layer(layer.inputs), cause);
      EXPECT_FAULT(layer(layer.leaves()).backward(layer.dy), "moe: experts must be from 0 to 3");
      EXPECT_ERROR(layer.reference_results(), cause);
      layer.experts = layer.experts.to(Device::cpu());
      EXPECT_ERROR(layer(layer.inputs), cause);
    }
  });
}

DEVICE_TEST("moe: bad arguments are refused") {
  const MoeCase good(any_experts(5, 2, 4), {}, device);
  const auto expect_refused = [&](const MoeCase& layer, std::string_view role, bool by_reference_too) {
    const std::string error = error_from([&] { layer(layer.inputs); });
    expect_contains(error, "moe: ");
    expect_contains(error, role);
    if (by_reference_too) EXPECT_ERROR(layer.reference_results(), "reference::moe");
  };
  constexpr std::array kRoles{"x", "weights", "gate_up", "down", "residual"};
  for (size_t i = kX; i <= kResidual; ++i) {
    INFO("input ", i);
    const Tensor& input = good.inputs[i];
    const auto with = [&](const Tensor& bad) {
      MoeCase layer = good;
      layer.inputs[i] = bad;
      return layer;
    };
    expect_refused(with(input.unsqueeze(0)), kRoles[i], true);
    for (int axis = 0; axis < input.dim(); ++axis) {
      expect_refused(with(input.slice(axis, 1)), kRoles[i], true);
    }
    for (const DType dtype : {f16, f64, i32}) expect_refused(with(input.to(dtype)), kRoles[i], false);
    if (i != kWeights) expect_refused(with(input.to(f32)), kRoles[i], false);
    if (i != kResidual) expect_refused(with({}), kRoles[i], true);
    if (!device.is_cpu()) expect_refused(with(input.to(Device::cpu())), kRoles[i], false);
  }

  MoeCase layer = good;
  for (const Tensor& experts : {good.experts.reshape({10}), good.experts.slice(0, 1),
                                good.experts.slice(1, 1), good.experts.to(f32), Tensor{}}) {
    layer.experts = experts;
    expect_refused(layer, "experts", true);
  }
  layer = good;
  layer.activation = ExpertActivation::squared_relu;
  expect_refused(layer, "gate_up", true);
  layer.activation = std::bit_cast<ExpertActivation>(99);
  expect_refused(layer, "no activation number 99", true);
  expect_refused(MoeCase(any_experts(5, 2, 0), {.experts = 0}, device), "there must be an expert", false);
}

}  // namespace
}  // namespace backreel::testing

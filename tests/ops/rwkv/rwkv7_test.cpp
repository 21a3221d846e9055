#include <algorithm>
#include <numeric>

#include "ops/common/kernel_override.h"
#include "tests/ops/rwkv/rwkv7_testing.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing::rwkv {
namespace {

// The state goes from (1, 2) to (8, -1) to (9, -4), and its gradient back from (3, 2) to (4, 10) to (-2, -6).
DEVICE_TEST("rwkv7: two tokens worked by hand") {
  const std::vector<std::vector<double>> expected{{8, -1, 18, -8}, {4, 0, 24, -2},    {8, 20, 9, 6},
                                                  {18, 1},         {-6, -12, 24, -3}, {12, 30, -6, -4},
                                                  {-2, -6},        {3, 2.5},          {9, -4}};
  for (const DType dtype : kFloats) {
    const auto tokens = [&](const std::vector<double>& values) {
      return floats(values, {1, 2, 1, std::ssize(values) / 2}, device, dtype);
    };
    const auto state = [&](double first, double second) {
      return floats({first, second}, {1, 1, 2, 1}, device, dtype == f64 ? f64 : f32);
    };
    const Case c{.in = {tokens({1, 2, 1, 1}), tokens({0, -kInf, 0, 0}), tokens({2, 1, 1, -1}), tokens({2, 3}),
                        tokens({1, 1, 0, 2}), tokens({1, -1, 1, 0}), state(1, 2)},
                 .dy = tokens({2, 4}),
                 .dstate_out = state(1, 0),
                 .scale = 0.5};
    const auto expect_right = [&](const Tensors& results) {
      for (size_t i = 0; i < expected.size(); ++i) {
        INFO(kResultNames[i]);
        expect_values(results[i], expected[i]);
      }
    };
    expect_right(reference_results_of(c));
    with_each_rwkv7_kernel(device, [&] { expect_right(results_of(c)); });
  }
}

DEVICE_TEST("rwkv7: gradients match finite differences") {
  for (const Sizes& sizes :
       {Sizes{.batch = 2, .length = 3, .width = 3, .value_width = 2},
        Sizes{.length = 68, .heads = 1, .width = 2, .value_width = 1, .boundaries = {0, 2, 2, 68}}}) {
    Case c = normal_case(sizes, device, f64);
    c.scale = -0.7;
    const Function both = [&](const Tensors& in) {
      const Rwkv7 out = call(c, in);
      return cat({out.y.reshape({-1}), out.state.reshape({-1})}, 0);
    };
    Tensors in;
    for (const Tensor& input : c.in) in.push_back(leaf(input));
    const CheckReport report = gradcheck(both, in);
    CHECK_MESSAGE(report.passed(), printed(report));
  }
}

DEVICE_TEST("rwkv7: random shapes, dtypes and layouts match the reference") {
  for_each_seed(device.is_cpu() ? 20 : 100, [&] {
    const bool fits_tensor_cores = any_between(0, 2) > 0;
    const auto any_width = [&] { return fits_tensor_cores ? 8 * any_between(1, 8) : any_between(1, 70); };
    Sizes sizes{.batch = any_between(1, 3),
                .length = any_between(1, any_of(std::array{4, 70, 140})),
                .heads = any_between(2, 3),
                .width = any_width(),
                .value_width = any_width()};
    if (sizes.batch == 1) sizes.boundaries = any_boundaries(sizes.length, any_between(1, 5));
    const DType dtype = fits_tensor_cores && any_bool() ? any_of(std::array{f16, bf16}) : any_of(kFloats);
    Case c = normal_case(sizes, device, dtype);
    c.scale = any_of(std::array{1.0, 0.125, -1.7});
    if (element_size(dtype) == 2 && any_bool()) c.in[kW] = c.in[kW].to(f32) * 1.01;
    for (Tensor& input : c.in) input = any_layout(input);
    c.dy = any_layout(c.dy);
    c.dstate_out = any_layout(c.dstate_out);
    if (c.cu_seqlens.defined()) c.cu_seqlens = any_index_form(c.cu_seqlens, device);
    if (any_between(0, 2) == 0) c.in[kState] = {};
    if (any_between(0, 2) == 0) (any_bool() ? c.dy : c.dstate_out) = {};
    expect_like_reference(c);
  });
}

DEVICE_TEST("rwkv7: lengths around a chunk match the reference") {
  for (const int64_t length : {1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 129}) {
    for (const DType dtype : {f16, bf16}) {
      expect_like_reference(
          normal_case({.batch = 2, .length = length, .width = usual_width(device)}, device, dtype));
    }
  }
}

DEVICE_TEST("rwkv7: narrow and wide heads match the reference [slow]") {
  const std::vector<std::array<int64_t, 3>> cases{{66, 1, 1},  {66, 1, 300}, {66, 300, 1},   {66, 8, 64},
                                                  {66, 64, 8}, {66, 72, 64}, {66, 128, 128}, {2, 257, 264}};
  for (const auto& [length, width, value_width] : cases) {
    for (const DType dtype : {bf16, f64}) {
      expect_like_reference(
          normal_case({.length = length, .width = width, .value_width = value_width}, device, dtype));
    }
  }
}

DEVICE_TEST("rwkv7: heads too wide for a thread's or a block's memory match the reference [slow]") {
  expect_like_reference(
      normal_case({.length = 3, .heads = 1, .width = 1100, .value_width = 1000}, device, f32));
  expect_like_reference(
      normal_case({.length = 66, .heads = 1, .width = 3, .value_width = 20'000}, device, f32));
}

CPU_TEST("rwkv7: each vector level matches the reference, and restores subnormals") {
  with_each_vector_level([&] {
    for (const DType dtype : kFloats) {
      expect_like_reference(normal_case({.length = 70, .width = 19, .value_width = 37}, device, dtype));
    }
  });
  CHECK((scalar(0x1p-120) * 0x1p-20).item<double>() == 0x1p-140);
}

DEVICE_TEST("rwkv7: pieces, cut anywhere, match the whole") {
  for_each_seed(6, [&] {
    Sizes sizes{.batch = any_between(1, 2), .length = 200, .width = usual_width(device)};
    if (sizes.batch == 1) sizes.boundaries = any_boundaries(200, 3);
    Case c = normal_case(sizes, device, any_of(std::array{f16, bf16, bf16, f32}));
    c.cuts = any_boundaries(200, any_between(2, 4));  // So the first and last pieces are empty.
    expect_like_reference(c);
  });
}

DEVICE_TEST("rwkv7: a token at a time matches the whole") {
  for (const DType dtype : kFloats) {
    Case c = normal_case({.batch = 2, .length = 70, .width = usual_width(device)}, device, dtype);
    const Rwkv7 whole = call(c, c.in);
    c.cuts.resize(69);
    std::iota(c.cuts.begin(), c.cuts.end(), 1);
    expect_like_reference(c);
    if (device.is_cpu()) expect_same_bits(call(c, c.in).y, whole.y);
  }
}

DEVICE_TEST("rwkv7: gradients come from y alone, and from the state alone") {
  for (const int64_t length : {1, 150}) {
    const Case c = normal_case({.length = length, .width = usual_width(device)}, device, bf16);
    expect_like_reference({.in = c.in, .dy = c.dy, .dstate_out = {}});
    expect_like_reference(c.without_states());
    Case from_state{.in = c.in, .dy = {}, .dstate_out = c.dstate_out};
    from_state.in[kW] = c.in[kW] * 0.05;  // Or it would not reach the first chunk.
    expect_like_reference(from_state);
  }
}

DEVICE_TEST("rwkv7: one tracked input gets the same gradient, and the others none") {
  const Case c = normal_case({.length = 70, .width = usual_width(device)}, device, bf16);
  with_each_rwkv7_kernel(device, [&] {
    const Tensors all = results_of(c);
    for (size_t tracked = kR; tracked <= kState; ++tracked) {
      Tensors in = c.in;
      in[tracked] = leaf(in[tracked]);
      Tensors expected(kState + 1);
      expected[tracked] = all[tracked];
      expect_same_results(results_of(c, in, call(c, in)), expected);
    }
  });
}

DEVICE_TEST("rwkv7: under NoGrad it gives the same bits, and keeps no states for backward") {
  const Case c = normal_case({.length = 2000, .width = 32}, device, bf16);
  Tensors in;
  for (const Tensor& input : c.in) in.push_back(leaf(input));
  const auto kept_bytes = [&](Rwkv7& out) {
    const size_t live = memory_stats(device).live_bytes;
    out = call(c, in);
    return memory_stats(device).live_bytes - live;
  };
  Rwkv7 tracked;
  Rwkv7 untracked;
  const size_t with_states = kept_bytes(tracked);
  const NoGrad no_grad;
  CHECK(with_states - kept_bytes(untracked) >= sizeof(float) * 31 * 2 * 32 * 32);
  CHECK(!untracked.y.requires_grad());
  expect_same_bits(untracked.y, tracked.y);
  expect_same_bits(untracked.state, tracked.state);
}

DEVICE_TEST("rwkv7: any size may be 0") {
  for (const Sizes& sizes :
       {Sizes{.batch = 0, .length = 70}, Sizes{.length = 0}, Sizes{.length = 70, .heads = 0},
        Sizes{.length = 70, .width = 0, .value_width = 8}, Sizes{.length = 70, .value_width = 0},
        Sizes{.length = 0, .boundaries = {0}}, Sizes{.length = 0, .boundaries = {0, 0, 0}}}) {
    const Case c = normal_case(sizes, device, bf16);
    expect_like_reference(c);
    expect_like_reference(c.without_states());
  }
}

DEVICE_TEST("rwkv7: an empty sequence passes on its state and that state's gradient, bit for bit") {
  for (const DType dtype : {f16, bf16, f64}) {
    for (const int64_t length : {0, 1, 130}) {
      Case c = normal_case({.length = 2 * length,
                            .width = usual_width(device),
                            .boundaries = {0, 0, length, length, 2 * length, 2 * length}},
                           device, dtype);
      c.dy = {};
      for (Tensor* x : {&c.in[kState], &c.dstate_out}) *x = any_bits(x->shape(), x->dtype()).to(device);
      with_each_rwkv7_kernel(device, [&] {
        const Tensors results = results_of(c);
        for (const int64_t empty : {0, 2, 4}) {
          expect_same_bits(results[kStateOut].select(0, empty), c.in[kState].select(0, empty));
          expect_same_bits(results[kState].select(0, empty), c.dstate_out.select(0, empty));
        }
      });
    }
  }
}

DEVICE_TEST("rwkv7: many more chunks than a GPU has SMs, in few heads and in many [slow]") {
  const int64_t width = usual_width(device);
  for (const Sizes& sizes :
       {Sizes{.length = 30'001, .heads = 1, .width = width},
        Sizes{.length = 9000, .heads = 3, .width = width, .boundaries = {0, 70, 8000, 9000}},
        Sizes{.batch = 3, .length = 130, .heads = 101, .width = width},
        Sizes{.batch = 300, .length = 1, .heads = 5, .width = width},
        Sizes{.length = 20'000, .width = width, .boundaries = any_boundaries(20'000, 400)}}) {
    Case c = normal_case(sizes, device, bf16);
    // Some channels remember across many chunks.
    c.in[kW] = c.in[kW] * pow(rand({width}, c.in[kW].options()), 4);
    expect_like_reference(c);
  }
}

GPU_TEST("rwkv7: the bits do not depend on how many blocks share the chunks") {
  // On one SM a block takes runs of chunks, and on all of them each chunk has a block of its own.
  for (const DType dtype : {bf16, f16}) {
    Case c = normal_case({.batch = 2, .length = 1100, .heads = 5}, device, dtype);
    c.in[kW].slice(1, 500, 570).fill_(-7);
    const Tensors expected = results_of(c);
    expect_accurate(c, expected, reference_results_of(c));
    const detail::Override forced(detail::kernel_override.multiprocessors, std::optional{1});
    expect_same_results(results_of(c), expected);
  }
}

DEVICE_TEST("rwkv7: twenty runs give the same bits") {
  const int64_t length = device.is_cpu() ? 200 : 5000;
  for (const int64_t heads : {1, device.is_cpu() ? 3 : 70}) {
    Case c = normal_case(
        {.length = length, .heads = heads, .width = usual_width(device), .boundaries = {0, 1, 70, length}},
        device, bf16);
    c.in[kW].slice(1, length / 2, (length / 2) + 70).fill_(-7);
    with_each_rwkv7_kernel(device, [&] {
      const Tensors first = results_of(c);
      for (int run = 1; run < 20; ++run) {
        const Tensors again = results_of(c);
        for (size_t i = 0; i < first.size(); ++i) {
          CHECK_MESSAGE(sum(again[i] != first[i]).item<int64_t>() == 0, kResultNames[i]);
        }
      }
    });
  }
}

DEVICE_TEST("rwkv7: a captured graph follows the boundaries and decays of each replay") {
  for (const int64_t length : {4, 200}) {
    const Case c = normal_case(
        {.length = length, .width = usual_width(device), .boundaries = {0, 0, 0, 0, length}}, device, bf16);
    const MultiFunction step = [&](const Tensors& in) {
      Case given = c;
      given.cu_seqlens = in[0];
      given.in[kW] = in[1];
      return results_of(given);
    };
    with_each_rwkv7_kernel(device, [&] {
      const MultiFunction captured = capture(device, step);
      for (const double strength : {1, 50, 5}) {
        const Tensors in{integers(any_boundaries(length, 4), device), c.in[kW] * strength};
        expect_same_results(captured(in), step(in));
      }
    });
  }
}

DEVICE_TEST("rwkv7: checkpoint gives the same gradients, and notices a changed scale") {
  Case c = normal_case({.length = 200, .width = usual_width(device), .boundaries = {0, 60, 110, 200}}, device,
                       bf16);
  const MultiFunction layer = [&](const Tensors& in) {
    const Rwkv7 out = call(c, in);
    return Tensors{out.y, out.state};
  };
  Tensors in;
  for (const Tensor& input : c.in) in.push_back(leaf(input));
  const Tensors out = checkpoint(layer, in);
  expect_same_results(results_of(c, in, {out[0], out[1]}), results_of(c));

  const Tensor y = checkpoint(layer, in)[0];
  c.scale = 2;
  EXPECT_ERROR(y.backward(c.dy), "checkpoint");
}

// A GPU runs backward too before it reports the fault, and must neither hang nor leave the tensors.
DEVICE_TEST("rwkv7: bad boundaries are refused, and the next call works") {
  for (const int64_t n : {3, 300}) {
    const Case c = normal_case({.length = n, .width = usual_width(device)}, device, bf16).without_states();
    const auto train = [&](const std::vector<int64_t>& boundaries) {
      return results_of(
          {.in = c.in, .dy = c.dy, .dstate_out = {}, .cu_seqlens = integers(boundaries, device)});
    };
    constexpr int64_t kFar = int64_t{1} << 40;
    EXPECT_ERROR(call({.in = {}, .dy = {}, .dstate_out = {}, .cu_seqlens = tensor({0, 2})}, c.in),
                 "rwkv7: cu_seqlens must end at");
    with_each_rwkv7_kernel(device, [&] {
      const Tensors before = train({0, 1, 2, n});
      EXPECT_FAULT(train({1, 2, 2, n}), "rwkv7: cu_seqlens must start at 0, but starts at 1");
      EXPECT_FAULT(train({-1000000, 1, 2, n}), "but starts at -1000000");
      EXPECT_FAULT(train({0, n - 1, 1, n}), "cu_seqlens must not decrease, but cu_seqlens[2] is 1 after");
      EXPECT_FAULT(train({0, n, 0, n, 0, n}), "must not decrease");
      EXPECT_FAULT(train({0, kFar, n, n}), "must not decrease");
      EXPECT_FAULT(train({0, -kFar, 1, n}), "must not decrease");
      EXPECT_FAULT(train({0, n - 1}), "tokens, but ends at " + printed(n - 1));
      EXPECT_FAULT(train({0, 1, 2, 1000000}), "but ends at 1000000");
      expect_same_results(train({0, 1, 2, n}), before);
    });
  }
}

DEVICE_TEST("rwkv7: bad arguments are refused") {
  const Tensors in =
      normal_case({.batch = 2, .length = 3, .heads = 4, .width = 5, .value_width = 6}, device, bf16).in;
  const auto replacing = [&](size_t i, const Tensor& other) {
    Tensors changed = in;
    changed[i] = other;
    return call({}, changed);
  };
  for (size_t i = kR; i <= kB; ++i) {
    const std::string role(1, "rwkvab"[i]);
    EXPECT_ERROR(replacing(i, {}), "rwkv7: " + role + " must hold a tensor");
    if (i == kR) continue;
    EXPECT_ERROR(replacing(i, in[i].to(f16)), "rwkv7: r and " + role + " must have one dtype");
    if (!device.is_cpu()) {
      EXPECT_ERROR(replacing(i, in[i].to(Device::cpu())), "r and " + role + " must be on one device");
    }
    if (i == kV) continue;
    for (int axis = 0; axis < 4; ++axis) {
      EXPECT_ERROR(replacing(i, in[i].slice(axis, 1)), "r and " + role + " must both be [B, T, H, K]");
    }
  }
  EXPECT_ERROR(replacing(kR, in[kR].to(i32)), "rwkv7: r must");
  EXPECT_ERROR(replacing(kR, in[kR].select(0, 0)), "rwkv7: r must be [B, T, H, K], but is bf16[3,4,5]");
  EXPECT_ERROR(replacing(kK, in[kK].to(f32)), "r and k must have one dtype");
  EXPECT_ERROR(replacing(kV, in[kV].select(0, 0)), "v must be [B, T, H, V]");
  EXPECT_ERROR(replacing(kV, in[kV].slice(2, 1)), "r must be [B, T, H, K] and v [B, T, H, V]");
  const Tensor& state = in[kState];
  for (const Tensor& bad :
       {state.to(bf16), state.to(f64), state.transpose(2, 3), state.slice(0, 1), state.select(0, 0)}) {
    EXPECT_ERROR(replacing(kState, bad), "rwkv7: state must be f32[2,4,5,6], which is [sequences, H, K, V]");
  }
  if (!device.is_cpu()) {
    EXPECT_ERROR(replacing(kState, state.to(Device::cpu())), "r and state must be on one device");
  }

  const auto with = [](const Tensor& x, const Rwkv7Options& options) {
    return rwkv7(x, x, x, x, x, x, options);
  };
  const Tensor one = in[kR].slice(0, 1);
  for (const double scale : {kNan, kInf, -1e60}) {
    EXPECT_ERROR(with(one, {.scale = scale}), "scale must be finite");
  }
  EXPECT_ERROR(with(in[kR], {.cu_seqlens = tensor({0, 3})}), "rwkv7: with cu_seqlens B must be 1");
  EXPECT_ERROR(with(one, {.cu_seqlens = tensor({0})}),
               "cu_seqlens must be 1-D and run from 0 to the 3 tokens");
  EXPECT_ERROR(with(one, {.cu_seqlens = tensor({0.0, 3.0})}), "cu_seqlens must be i32 or i64");
  EXPECT_ERROR(with(one, {.cu_seqlens = tensor({0, 1, 2, 3}), .state = state}), "state must be f32[3,4,5,5]");

  const Tensor& x = in[kR];
  EXPECT_ERROR(reference::rwkv7(x, x, x, x, in[kV], x),
               "reference::rwkv7: a must be [2,3,4,5], but is bf16[2,3,4,6]");
  EXPECT_ERROR(reference::rwkv7(x, x, x, x, x, x, {.state = state}), "state must be [2,4,5,5]");
  EXPECT_ERROR(reference::rwkv7_backward(in[kV], {}, x, x, x, x, x, x), "dy must be [2,3,4,5]");
}

}  // namespace
}  // namespace backreel::testing::rwkv

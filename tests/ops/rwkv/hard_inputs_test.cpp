#include <cmath>

#include "tests/ops/rwkv/rwkv7_testing.h"

// Inputs that break a chunked kernel which divides by the decay, or whose operands have the range of f16.
namespace backreel::testing::rwkv {
namespace {

// Two whole chunks and a part.
Case three_chunks(Device device, DType dtype) {
  return normal_case({.length = 150, .width = usual_width(device)}, device, dtype);
}

// For f16 and bf16, and for bf16 with w in f32. `change` makes w [1, 150, H, K] in f32 from RWKV-7's own.
void expect_right_with_decays(Device device, const std::function<Tensor(const Tensor&)>& change) {
  for (const auto& [dtype, w_dtype] : {std::pair{f16, f16}, {bf16, bf16}, {bf16, f32}}) {
    Case c = three_chunks(device, dtype);
    c.in[kW] = change(c.in[kW].to(f32)).to(w_dtype);
    expect_like_reference(c);
  }
}

DEVICE_TEST("rwkv7: decays of every strength match the reference") {
  for (const double w : {0.0, -0.01, -0.6, -1.5, -3.0, -6.0, -12.0, -25.0, -50.0, -1e30, -kInf}) {
    INFO("w is about ", w);
    expect_right_with_decays(device, [&](const Tensor& weak) { return (1.1 + (weak / 3)) * w; });
  }
}

DEVICE_TEST("rwkv7: channels of strong decay beside channels of none") {
  for (const double strong : {-3.0, -50.0, -kInf}) {
    INFO("w is 0 or ", strong);
    expect_right_with_decays(device, [&](const Tensor& weak) {
      return where(rand({weak.size(3)}, weak.options()) < 0.5, zeros_like(weak), strong);
    });
  }
  INFO("from -0.001 to -100 by channel");
  expect_right_with_decays(device, [](const Tensor& weak) {
    return weak * pow(10, (5 * rand({weak.size(3)}, weak.options())) - 2.5);
  });
}

DEVICE_TEST("rwkv7: decays that change along a sequence") {
  const auto with_run = [&](int64_t begin, int64_t end, double w) {
    INFO("w is ", w, " from token ", begin, " to ", end);
    expect_right_with_decays(device, [&](const Tensor& weak) {
      const Tensor changed = weak * 0.1;
      changed.slice(1, begin, end).fill_(w);
      return changed;
    });
  };
  for (const int64_t token : {0, 37, 63, 64, 149}) with_run(token, token + 1, -kInf);
  // A running sum of w has no digits left for the weak decays after this one.
  with_run(70, 71, -1e7);
  with_run(70, 71, -6e4);
  with_run(0, 64, -20);
  with_run(64, 128, -4);
  with_run(40, 90, -12);
  for (const double w : {-8.0, -kInf}) {
    INFO("w is ", w, " in scattered elements");
    expect_right_with_decays(device, [&](const Tensor& weak) { return where(weak > -0.57, weak, w); });
  }
}

// Every token undoes the last, so the triangular matrix of a chunk is all ones.
DEVICE_TEST("rwkv7: the same key on every token, with rate 1 and no decay") {
  for (const DType dtype : kFloats) {
    Case c = three_chunks(device, dtype);
    const Tensor key = c.in[kA].slice(1, 0, 1).expand(c.in[kA].shape());
    c.in[kW] = zeros_like(c.in[kW]);
    c.in[kA] = -key;
    c.in[kB] = c.in[kK] = key;
    expect_like_reference(c);
  }
}

DEVICE_TEST("rwkv7: packed lengths of 0, 1, 63, 64 and 65 are each as if run alone") {
  for (const std::vector<int64_t>& boundaries :
       {std::vector<int64_t>{0, 0, 1, 64, 128, 193}, {0, 65, 129, 192, 193, 193}}) {
    for (const DType dtype : kFloats) {
      const Case c =
          normal_case({.length = 193, .width = usual_width(device), .boundaries = boundaries}, device, dtype);
      std::vector<Tensors> parts(kResultNames.size());
      for (int64_t i = 0; i < 5; ++i) {
        const auto tokens = [&](const Tensor& x) { return x.slice(1, boundaries[i], boundaries[i + 1]); };
        Case alone{.in = {}, .dy = tokens(c.dy), .dstate_out = c.dstate_out.slice(0, i, i + 1)};
        for (size_t input = kR; input <= kB; ++input) alone.in.push_back(tokens(c.in[input]));
        alone.in.push_back(c.in[kState].slice(0, i, i + 1));
        const Tensors results = reference_results_of(alone);
        for (size_t j = 0; j < parts.size(); ++j) parts[j].push_back(results[j]);
      }
      Tensors expected;
      for (size_t j = 0; j < parts.size(); ++j) {
        expected.push_back(cat(parts[j], j == kState || j == kStateOut ? 0 : 1));
      }
      INFO(printed(dtype), ", cu_seqlens ", printed(c.cu_seqlens));
      with_each_rwkv7_kernel(device, [&] { expect_accurate(c, results_of(c), expected); });
    }
  }
}

// The seven inputs, and then the gradients of y and of the returned state.
Tensor& tensor_of(Case& c, size_t i) {
  if (i < kY) return c.in[i];
  return i == kY ? c.dy : c.dstate_out;
}
constexpr std::array<std::string_view, 9> kTensorNames{"r", "w",     "k",  "v",         "a",
                                                       "b", "state", "dy", "dstate_out"};

DEVICE_TEST("rwkv7: one bf16 tensor may be very large or very small") {
  const Case usual = three_chunks(device, bf16);
  for (const Index i : {kR, kK, kV, kA, kB, kState, kY, kStateOut}) {
    for (const double factor : {1e-20, 1e15}) {
      if ((i == kA || i == kB) && factor > 1) continue;  // The state would grow without bound.
      INFO(kTensorNames[i], " times ", factor);
      Case c = usual;
      tensor_of(c, i) = tensor_of(c, i) * factor;
      expect_like_reference(c);
      // A term of the usual size would hide a small one that is lost. Weak decay keeps that within f32.
      if (i == kState) c.in[kV] = zeros_like(c.in[kV]);
      if (i == kStateOut) c.dy = {};
      c.in[kW] = c.in[kW] * 0.05;
      expect_like_reference(i == kState || i == kStateOut ? c : c.without_states());
    }
  }
}

DEVICE_TEST("rwkv7: one tensor may be all zeros") {
  const Case usual = three_chunks(device, f16);
  for (size_t i = 0; i < kTensorNames.size(); ++i) {
    INFO(kTensorNames[i]);
    Case c = usual;
    tensor_of(c, i) = zeros_like(tensor_of(c, i));
    expect_like_reference(i == kState || i == kStateOut ? c : c.without_states());
  }
}

// Rows of the state, or its columns, change their unit, and so does all that meets them. The results then
// only change their units too, so the small channels can be held to the same precision as the large.
DEVICE_TEST("rwkv7: channels may differ by a factor of 10^4") {
  for (const bool of_keys : {true, false}) {
    INFO(std::string(of_keys ? "channels of K" : "channels of V"));
    Case c = three_chunks(device, bf16);
    const Tensor up = pow(10, (4 * rand({usual_width(device)}, {.device = device})) - 2);
    const Tensor down = 1 / up;
    const Tensors factors = of_keys
                                ? Tensors{down, {}, up, {}, down, up, up.unsqueeze(1), {}, down.unsqueeze(1)}
                                : Tensors{{}, {}, {}, up, {}, {}, up, down, down};
    Tensors units(factors.size());
    for (size_t i = 0; i < factors.size(); ++i) {
      if (!factors[i].defined()) continue;
      Tensor& x = tensor_of(c, i);
      x = (x.to(f32) * factors[i]).to(x.dtype());
      units[i] = 1 / factors[i];
    }
    expect_like_reference(c, units);
  }
  for (const Index i : {kR, kK, kV, kY}) {
    INFO("channels of ", kTensorNames[i], " alone");
    Case c = three_chunks(device, bf16);
    tensor_of(c, i) = tensor_of(c, i) * pow(10, (4 * rand({usual_width(device)}, c.dy.options())) - 2);
    expect_like_reference(c);
  }
}

DEVICE_TEST("rwkv7: a and b may be scaled against each other") {
  for (const auto& [dtype, factor] : {std::pair{bf16, 1e6}, {bf16, 1e-6}, {f16, 1e3}, {f16, 1e-3}}) {
    INFO("a times ", printed(factor));
    Case c = three_chunks(device, dtype);
    c.in[kA] = c.in[kA] * factor;
    c.in[kB] = c.in[kB] / factor;
    c.scale = 0x1p-6;  // So that da and db fit f16.
    c.dstate_out = c.dstate_out * c.scale;
    expect_like_reference(c);
  }
}

DEVICE_TEST("rwkv7: the state of f16 data, or its gradient, may exceed the range of f16") {
  for (const bool is_gradient : {false, true}) {
    INFO("the gradient: ", is_gradient);
    Case c = three_chunks(device, f16);
    const auto [large, small] = is_gradient ? std::pair{0x1p-10, 0x1p9} : std::pair{0x1p9, 0x1p-10};
    for (const Index i : {kK, kV}) tensor_of(c, i) = tensor_of(c, i) * large;
    for (const Index i : {kR, kY}) tensor_of(c, i) = tensor_of(c, i) * small;
    c.in[kState] = c.in[kState] * (large * large);
    c.dstate_out = c.dstate_out * (small * small);
    CHECK(max(abs(results_of(c)[is_gradient ? kState : kStateOut])).item<double>() > 65504);
    expect_like_reference(c);
  }
}

DEVICE_TEST("rwkv7: NaN and Inf stay in their sequence and head") {
  for (const std::vector<int64_t>& boundaries : {std::vector<int64_t>{0, 70, 145, 160}, {0, 1, 2, 3}}) {
    // Narrow heads leave a part of each tile to their neighbours.
    for (const int64_t width : {24, 64}) {
      const Case clean = normal_case(
          {.length = boundaries[3], .heads = 3, .width = width, .boundaries = boundaries}, device, bf16);
      const auto middle = [&](const Tensor& x, size_t i) {
        const bool is_state = i == kState || i == kStateOut;
        return is_state ? x.select(0, 1).select(0, 1) : x.slice(1, boundaries[1], boundaries[2]).select(2, 1);
      };
      const auto elsewhere = [&](Tensors results) {
        for (size_t i = 0; i < results.size(); ++i) middle(results[i], i).fill_(0);
        return results;
      };
      with_each_rwkv7_kernel(device, [&] {
        const Tensors expected = elsewhere(results_of(clean));
        for (size_t i = 0; i < kTensorNames.size(); ++i) {
          const double poison = i == kW || any_bool() ? kNan : kInf;
          INFO(poison, " in ", kTensorNames[i], ", of width ", width, " and ", boundaries[3], " tokens");
          Case c = clean;
          tensor_of(c, i) = tensor_of(c, i).clone();
          middle(tensor_of(c, i), i).fill_(poison);
          const Tensors results = results_of(c);
          CHECK(!std::isfinite(sum(middle(results[i < kY ? kY : kV], kY)).item<double>()));
          expect_same_results(elsewhere(results), expected);
        }
      });
    }
  }
}

GPU_TEST("rwkv7: the largest benchmarks are right [slow]") {
  for (const Sizes& sizes :
       {Sizes{.batch = 8, .length = 4096, .heads = 64}, Sizes{.batch = 16, .length = 1024, .heads = 12},
        Sizes{.length = 16384, .heads = 32}}) {
    expect_large_case_right(normal_case(sizes, device, bf16).without_states());
  }
  expect_large_case_right(normal_case({.batch = 256, .length = 1, .heads = 64}, device, bf16));
}

}  // namespace
}  // namespace backreel::testing::rwkv

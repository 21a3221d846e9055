// Sizes that cross each boundary in moe's GPU kernels. Hopper's take tiles of 256 rows of one expert, in
// slabs of 64 and warps of 16, by up to 256 features in steps of 64. They read K in steps of 64, through 4
// stages.
#include "ops/common/kernel_override.h"
#include "tests/ops/moe/moe_testing.h"

namespace backreel::testing {
namespace {

using detail::kernel_override;
using detail::KernelChoice;
using detail::Override;

// In both 16-bit dtypes and every layout of the matrices, from one run of the reference.
void expect_tuned_like_reference(const Tensor& experts, const MoeSpec& spec, Device device) {
  INFO("experts ", experts.shape(), ", E ", spec.experts, ", D ", spec.width, ", N ", spec.hidden,
       ", activation ", static_cast<int>(spec.activation));
  const Override tuned(kernel_override.choice, KernelChoice::tuned);
  const MoeCase exact_in_both =
      MoeCase(experts, spec, device).changed([](const Tensor& values) { return values.to(f16); });
  const Tensors expected = exact_in_both.reference_results();
  for (const DType dtype : {bf16, f16}) {
    const MoeCase dense = exact_in_both.changed([&](const Tensor& values) { return values.to(dtype); });
    for (const MoeCase& layer : {dense, dense.transposed(kGateUp), dense.transposed(kDown),
                                 dense.transposed(kGateUp).transposed(kDown)}) {
      INFO("gate_up is dense: ", layer.inputs[kGateUp].is_contiguous(),
           ", down is dense: ", layer.inputs[kDown].is_contiguous());
      const Tensors results = layer.results();
      expect_near_results(results, expected, dtype);
      expect_same_results(layer.results(), results);

      Tensors widened = layer.leaves();
      for (const MoeTensor matrix : {kGateUp, kDown}) widened[matrix].set_grad_dtype(f32);
      expect_near_results(layer.results(widened), expected, dtype);

      // With nothing to keep for backward.
      Tensors untracked(kY + 1);
      untracked[kY] = layer(layer.inputs);
      expect_near_results(untracked, expected, dtype);
    }
  }
}

GPU_TEST("moe: small cases for the sanitizer") {
  for (const ExpertActivation activation : kExpertActivations) {
    expect_tuned_like_reference(experts_with_sizes({70, 0, 1, 260}, 2),
                                {.width = 72, .hidden = 136, .activation = activation}, device);
  }
  expect_tuned_like_reference(any_experts(2, 3, 4), {.width = 72, .hidden = 136}, device);
}

GPU_TEST("moe: experts, widths and hidden widths on each side of a warp, a slab, a tile and a step") {
  const std::vector<int64_t> sizes{0, 1, 15, 17, 63, 64, 65, 128, 0, 129, 255, 256, 257, 600, 0};
  constexpr std::array<std::pair<int64_t, int64_t>, 8> kWidths{
      {{8, 8}, {64, 64}, {72, 136}, {264, 72}, {8, 264}, {1096, 8}, {72, 520}, {136, 200}}};
  for (const auto& [width, hidden] : kWidths) {
    // The two gated activations differ in arithmetic alone.
    for (const ExpertActivation activation :
         {width == 72 ? ExpertActivation::geglu : ExpertActivation::swiglu, ExpertActivation::squared_relu}) {
      expect_tuned_like_reference(experts_with_sizes(sizes, any_between(1, 3)),
                                  {.experts = std::ssize(sizes),
                                   .width = width,
                                   .hidden = hidden,
                                   .activation = activation,
                                   .has_residual = any_bool()},
                                  device);
    }
  }
}

GPU_TEST("moe: the GEMVs of decoding, small enough for the sanitizer") {
  const Override portable(kernel_override.choice, KernelChoice::portable);
  struct Sizes {
    int64_t tokens, choices, width, hidden;
  };
  // More choices than a block has warps, and rows longer than a warp takes in one round of loads.
  for (const auto [tokens, choices, width, hidden] :
       {Sizes{1, 1, 8, 8}, {1, 11, 72, 24}, {5, 2, 1096, 40}, {3, 4, 40, 1096}}) {
    for (const DType dtype : kFloats) {
      for (const ExpertActivation activation : kExpertActivations) {
        INFO(tokens, " x ", choices, ", D ", width, ", N ", hidden, ", ", dtype);
        const MoeCase layer(topk(rand({tokens, 13}), choices).indices - 1,
                            {12, width, hidden, dtype, activation, any_bool()}, device);
        const Tensors results = layer.results();
        expect_near_results(results, layer.reference_results(), dtype);
        expect_same_bits(layer(layer.inputs), results[kY]);
      }
    }
  }
  const MoeCase bad(tensor({0, 4}).reshape({1, 2}).to(device), {}, device);
  EXPECT_FAULT(bad(bad.inputs), "moe: experts must be from 0 to 3, but the one at position 1 is 4");
}

// A tile's epilogue overlaps the next tile's mainloop, which may be shorter than it or longer.
GPU_TEST("moe: many tiles for each cluster") {
  const Override few(kernel_override.multiprocessors, std::optional(4));
  const Tensor experts = experts_with_sizes({300, 1, 0, 65, 20}, 2);
  for (const auto& [width, hidden] : {std::pair{8, 520}, {264, 264}, {1096, 264}}) {
    expect_tuned_like_reference(experts, {.experts = 5, .width = width, .hidden = hidden}, device);
  }
  expect_tuned_like_reference(
      experts, {.experts = 5, .width = 264, .hidden = 1096, .activation = ExpertActivation::squared_relu},
      device);
}

GPU_TEST("moe: more tiles than a whole GPU has clusters") {
  expect_tuned_like_reference(any_experts(700, 4, 300), {.experts = 300, .width = 72, .hidden = 24}, device);
}

GPU_TEST("moe: sums of over 16384 terms, whose accumulators are promoted") {
  expect_tuned_like_reference(experts_with_sizes({3, 16500, 0, 70}, 2), {.width = 72, .hidden = 8}, device);
  const Tensor experts = experts_with_sizes({70, 3}, 1);
  expect_tuned_like_reference(experts, {.experts = 2, .width = 16456, .hidden = 8}, device);
  expect_tuned_like_reference(experts, {.experts = 2, .width = 8, .hidden = 16456}, device);
}

GPU_TEST("moe: each kernel that sorts the slots by expert [slow]") {
  for (const int64_t tokens : {2048, 2049, 200'000}) {
    for (const int64_t experts : {5, 512, 513}) {
      const MoeCase layer(any_experts(tokens, 4, experts), {.experts = experts, .width = 8, .dtype = f16},
                          device);
      expect_moe_like_reference(layer);
    }
  }
}

GPU_TEST("moe: a large layer with skewed routing equals the composed route [slow]") {
  constexpr int64_t kTokens = 8200;
  constexpr int64_t kExperts = 64;
  const Tensor experts = (pow(kExperts + 1, rand({kTokens, 8})) - 1.2).to(i64);
  experts.slice(0, 100, 200).fill_(-1);
  for (const DType dtype : {bf16, f16}) {
    const MoeCase dense(experts, {.experts = kExperts, .width = 1536, .hidden = 776, .dtype = dtype}, device);
    const Tensors expected = [&] {
      const Override composed(kernel_override.choice, KernelChoice::portable);
      return dense.changed([](const Tensor& values) { return values.to(f32); }).results();
    }();
    for (const MoeCase& layer : {dense, dense.transposed(kGateUp).transposed(kDown)}) {
      const Tensors results = layer.results();
      expect_near_results(results, expected, dtype);
      for (int repeat = 0; repeat < 3; ++repeat) expect_same_results(layer.results(), results);
    }
  }
}

}  // namespace
}  // namespace backreel::testing

#pragma once

#include "ops/common/kernel_override.h"
#include "tests/support/testing.h"

// What the tests of the indexer share.
namespace backreel::testing {

struct IndexerSizes {
  int64_t batch, queries, keys, heads, width;
};

struct IndexerInputs {
  static IndexerInputs of(const IndexerSizes& n, Device device, DType dtype) {
    return {normal({n.batch, n.queries, n.heads, n.width}, device, dtype),
            normal({n.batch, n.keys, n.width}, device, dtype),
            normal({n.batch, n.queries, n.heads}, device, dtype != f64 && any_bool() ? f32 : dtype)};
  }

  static IndexerInputs any(Device device) {
    return of(
        {any_between(1, 3), any_between(1, 20), any_between(1, 150), any_between(1, 9), any_between(1, 40)},
        device, any_of(kFloats));
  }

  // Small integers, whose scores are exact in any order and full of ties.
  IndexerInputs truncated() const {
    const auto whole = [](const Tensor& x) { return x.to(i32).to(x.dtype()); };
    return {whole(q), whole(k), whole(weights)};
  }

  IndexerInputs in_any_layout() const { return {any_layout(q), any_layout(k), any_layout(weights)}; }

  Tensor scores() const { return indexer_scores(q, k, weights); }
  Tensor expected_scores() const { return reference::indexer_scores(q, k, weights); }

  std::string name() const {
    return "q " + printed(q.dtype()) + printed(q.shape()) + ", " + printed(k.size(1)) + " keys";
  }

  Tensor q, k, weights;
};

// Sizes on both sides of the edges of the Hopper kernel's tiles.
inline constexpr std::array<IndexerSizes, 12> kHopperIndexerSizes{{{1, 1, 1, 64, 128},
                                                                   {2, 1, 5000, 64, 128},
                                                                   {3, 7, 63, 64, 64},
                                                                   {1, 8, 64, 64, 72},
                                                                   {2, 9, 65, 64, 128},
                                                                   {2, 33, 5000, 64, 72},
                                                                   {3, 1, 65, 32, 72},
                                                                   {1, 7, 5000, 32, 128},
                                                                   {2, 8, 1, 32, 64},
                                                                   {2, 9, 64, 32, 8},
                                                                   {3, 33, 63, 32, 128},
                                                                   {1, 33, 5000, 32, 64}}};

inline void for_each_hopper_case(Device device, const std::function<void(const IndexerInputs&)>& body) {
  for (const IndexerSizes& sizes : kHopperIndexerSizes) {
    for (const DType dtype : {bf16, f16}) {
      const IndexerInputs in = IndexerInputs::of(sizes, device, dtype);
      INFO(in.name());
      body(in);
    }
  }
}

// The plain kernel, and the tuned one. Few SMs make a persistent block take many tiles.
inline void with_each_indexer_kernel(const std::function<void()>& body) {
  using enum detail::KernelChoice;
  for (const detail::KernelOverride& choice : {detail::KernelOverride{.choice = plain},
                                               {.choice = tuned},
                                               {.multiprocessors = 1},
                                               {.multiprocessors = 3}}) {
    INFO("plain ", choice.choice == plain, ", SMs ", choice.multiprocessors.value_or(0));
    const detail::Override forced(detail::kernel_override, choice);
    body();
  }
}

}  // namespace backreel::testing

#include "cuda/primitives/counting_sort.cuh"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/rows.cuh"
#include "cuda/primitives/sort.cuh"
#include "ops/moe/routing_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

struct KeyOfSlot {
  ExpertIds experts;

  __device__ int64_t operator()(int64_t slot) const { return experts[slot]; }
};

// After the radix sort, thread i handles row i and expert i.
struct StoreRowsAndSizes {
  RoutingParams params;
  SortedItems slots;

  __device__ void operator()(int64_t i) const {
    if (i < slots.count) params.place(slots.items[i], slots.keys[i], i);
    if (i < params.experts.ids.limit) params.set_size(i, {slots.count_below(i), slots.count_below(i + 1)});
  }
};

// A thread takes one vector of one token, and loops over the token's choices.
template <class T, int Count>
struct UnpermuteVector {
  UnpermuteTokensParams params;
  Divisor by_vectors;

  __device__ void operator()(int64_t i) const {
    using Values = Pack<Wide<T>, Count>;
    const Slots& slots = params.slots;
    const int64_t first_slot = by_vectors.quotient(i) * slots.choices;
    const T* column = static_cast<const T*>(params.rows) + (by_vectors.remainder(i) * Count);
    const T* addend = static_cast<const T*>(params.addend);
    const Values added = addend == nullptr ? Values{} : load_widened<Count>(addend + (i * Count));
    Values sums{};
    // Each batch's loads are all in flight before the first is used.
    constexpr int kBatch = 4;
    for (int64_t first = 0; first < slots.choices; first += kBatch) {
      int64_t rows[kBatch];
      Wide<T> weights[kBatch];
      Pack<T, Count> terms[kBatch] = {};
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const bool exists = first + k < slots.choices;
        rows[k] = exists ? slots.row_of[first_slot + first + k] : -1;
        weights[k] = exists ? slots.weight<T>(first_slot + first + k) : 0;
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (rows[k] >= 0) terms[k] = load_cs<T, Count>(column + (rows[k] * params.width));
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Wide<T> weight = rows[k] >= 0 ? weights[k] : 0;
        const Values values = widened(terms[k]);
#pragma unroll
        for (int j = 0; j < Count; ++j) sums[j] += weight * values[j];
      }
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) sums[j] += added[j];
    store_rounded(static_cast<T*>(params.out) + (i * Count), sums);
  }
};

}  // namespace

void RoutingParams::run(Gpu device) const {
  if (counting_sort::supports(count, experts.key_limit())) {
    return counting_sort::launch(device, experts, experts.key_limit(), count, *this);
  }
  const StableSort by_expert(device, count, experts.key_limit(), KeyOfSlot{experts});
  launch_for_each(device, std::max(count, experts.ids.limit), StoreRowsAndSizes{*this, by_expert.sorted()});
}

void UnpermuteTokensParams::run(Gpu device) const {
  visit_vector_width(dtype, width * element_size(dtype) % kPackBytes == 0, [&]<class T, int Count>() {
    launch_for_each(device, tokens * width / Count, UnpermuteVector<T, Count>{*this, Divisor(width / Count)});
  });
}

template void RowParams<PermuteTokens>::run(Gpu) const;

}  // namespace backreel::detail

#include "cuda/primitives/counting_sort.cuh"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/pack.cuh"
#include "cuda/primitives/rows.cuh"
#include "cuda/primitives/sort.cuh"
#include "ops/moe/routing_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

struct StoreRow {
  int64_t* row_of_slot;

  __device__ void operator()(int slot, int /*expert*/, int row) const { row_of_slot[slot] = row; }
};

// After the radix sort, thread i handles row i and expert i.
struct StoreRowsAndSizes {
  RoutingParams params;
  SortedItems slots;

  __device__ void operator()(int64_t i) const {
    if (i < slots.count) params.row_of_slot[slots.items[i]] = i;
    if (i < params.experts.limit) params.batch_sizes[i] = slots.count_below(i + 1) - slots.count_below(i);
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
#pragma unroll 2
    for (int64_t slot = first_slot; slot < first_slot + slots.choices; ++slot) {
      const Values terms = load_widened<Count>(column + (slots.row_of[slot] * params.width));
      const Wide<T> weight = slots.weight<T>(slot);
#pragma unroll
      for (int j = 0; j < Count; ++j) sums[j] += weight * terms[j];
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) sums[j] += added[j];
    store_rounded(static_cast<T*>(params.out) + (i * Count), sums);
  }
};

}  // namespace

void RoutingParams::run(Gpu device) const {
  if (counting_sort::supports(slots, experts.limit)) {
    return counting_sort::launch(device, experts, slots, StoreRow{row_of_slot}, batch_sizes);
  }
  const StableSort by_expert(device, slots, experts);
  launch_for_each(device, std::max(slots, experts.limit), StoreRowsAndSizes{*this, by_expert.sorted()});
}

void UnpermuteTokensParams::run(Gpu device) const {
  visit_vector_width(dtype, width * element_size(dtype) % kPackBytes == 0, [&]<class T, int Count>() {
    launch_for_each(device, tokens * width / Count, UnpermuteVector<T, Count>{*this, Divisor(width / Count)});
  });
}

template void RowParams<PermuteTokens>::run(Gpu) const;

}  // namespace backreel::detail

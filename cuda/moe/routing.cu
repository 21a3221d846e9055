#include "counting_sort.cuh"
#include "divisor.h"
#include "pack.cuh"
#include "routing_kernel.h"
#include "sort.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

struct NoteRow {
  int64_t* row_of_slot;

  __device__ void operator()(int slot, int /*expert*/, int row) const { row_of_slot[slot] = row; }
};

// Thread i serves row i and expert i.
struct PlaceSlots {
  RoutingKernel kernel;
  SortedItems slots;

  __device__ void operator()(int64_t i) const {
    if (i < slots.count) kernel.row_of_slot[slots.items[i]] = i;
    if (i < kernel.experts.limit) kernel.batch_sizes[i] = slots.count_below(i + 1) - slots.count_below(i);
  }
};

// A thread takes one cell of one token.
template <class T, int Count>
struct CollectCells {
  CollectRowsKernel kernel;
  Divisor by_cells;

  __device__ void operator()(int64_t i) const {
    using Values = Pack<Wide<T>, Count>;
    const Slots& slots = kernel.slots;
    const int64_t first_slot = by_cells.quotient(i) * slots.choices;
    const T* column = static_cast<const T*>(kernel.rows) + (by_cells.remainder(i) * Count);
    const T* addend = static_cast<const T*>(kernel.addend);
    const Values earlier = addend == nullptr ? Values{} : load_widened<Count>(addend + (i * Count));
    Values sums{};
#pragma unroll 2
    for (int64_t slot = first_slot; slot < first_slot + slots.choices; ++slot) {
      const Values terms = load_widened<Count>(column + (slots.row_of[slot] * kernel.width));
      const Wide<T> weight = slots.weight<T>(slot);
#pragma unroll
      for (int j = 0; j < Count; ++j) sums[j] += weight * terms[j];
    }
#pragma unroll
    for (int j = 0; j < Count; ++j) sums[j] += earlier[j];
    store_rounded(static_cast<T*>(kernel.out) + (i * Count), sums);
  }
};

}  // namespace

void RoutingKernel::run(Gpu device) const {
  if (counting_sort::takes(slots, experts.limit)) {
    return counting_sort::launch(device, experts, slots, NoteRow{row_of_slot}, batch_sizes);
  }
  const StableSort by_expert(device, slots, experts);
  launch_for_each(device, std::max(slots, experts.limit), PlaceSlots{*this, by_expert.sorted()});
}

void CollectRowsKernel::run(Gpu device) const {
  visit_cells(dtype, width * element_size(dtype) % kPackBytes == 0, [&]<class T, int Count>() {
    launch_for_each(device, tokens * width / Count, CollectCells<T, Count>{*this, Divisor(width / Count)});
  });
}

}  // namespace backreel::detail

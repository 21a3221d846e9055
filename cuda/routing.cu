#include "routing_kernel.h"
#include "sort.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

struct ExpertOfSlot {
  BoundedIndices experts;

  __device__ int64_t operator()(int64_t slot) const { return experts[slot]; }
};

// Thread i serves row i and expert i.
struct PlaceSlots {
  RoutingKernel kernel;
  SortedItems slots;

  __device__ void operator()(int64_t i) const {
    if (i < slots.count) kernel.place(slots.items[i], i);
    if (i < kernel.experts.limit) kernel.batch_sizes[i] = slots.count_below(i + 1) - slots.count_below(i);
  }
};

}  // namespace

void RoutingKernel::run(Gpu device) const {
  const StableSort by_expert(device, slots, experts.limit, ExpertOfSlot{experts});
  launch_for_each(device, std::max(slots, experts.limit), PlaceSlots{*this, by_expert.sorted()});
}

}  // namespace backreel::detail

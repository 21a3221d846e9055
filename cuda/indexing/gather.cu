#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "ops/indexing/gather_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread copies one vector of one slice: a pack where alignment allows, or else an element.
template <class Vector>
struct CopySlices {
  GatherParams params;
  int64_t vectors_per_slice;
  Divisor by_vectors_per_slice;

  __device__ void operator()(int64_t i) const {
    const int64_t slice = by_vectors_per_slice.quotient(i);
    const int64_t source = i + ((params.map.table_slice(slice) - slice) * vectors_per_slice);
    static_cast<Vector*>(params.gathered)[i] = static_cast<const Vector*>(params.table)[source];
  }
};

}  // namespace

void GatherParams::run(Gpu device) const {
  const int64_t slice_bytes = map.slice_size() * static_cast<int64_t>(element_size(dtype));
  const auto copy_as = [&]<class Vector>() {
    const int64_t vectors = slice_bytes / static_cast<int64_t>(sizeof(Vector));
    launch_for_each(device, map.slices() * vectors, CopySlices<Vector>{*this, vectors, Divisor(vectors)});
  };
  if (slice_bytes % kPackBytes == 0 && is_aligned(table) && is_aligned(gathered)) {
    copy_as.operator()<uint4>();
  } else {
    visit_bits(dtype, copy_as);
  }
}

}  // namespace backreel::detail

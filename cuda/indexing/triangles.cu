#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "ops/indexing/triangle_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

template <class Bits>
struct CopyOrZero {
  TriangleParams params;
  Divisor by_rows, by_columns;

  __device__ void operator()(int64_t i) const {
    const Range kept = params.kept_columns(by_rows.remainder(by_columns.quotient(i)));
    const bool is_kept = kept.contains(by_columns.remainder(i));
    static_cast<Bits*>(params.out)[i] = is_kept ? static_cast<const Bits*>(params.in)[i] : Bits{0};
  }
};

}  // namespace

void TriangleParams::run(Gpu device) const {
  visit_bits(dtype, [&]<class Bits>() {
    launch_for_each(device, matrices * rows * columns,
                    CopyOrZero<Bits>{*this, Divisor(rows), Divisor(columns)});
  });
}

}  // namespace backreel::detail

#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "ops/attention/kv_cache_params.h"

namespace backreel::detail {
namespace {

template <class T>
struct CopyElement {
  AppendToCacheParams params;

  __device__ void operator()(int64_t i) const {
    const int64_t column = i % params.width;
    params.copy<T>(i / params.width, column, column + 1);
  }
};

}  // namespace

void AppendToCacheParams::run(Gpu device) const {
  visit_bits(dtype, [&]<class T>() { gpu::launch_for_each(device, rows() * width, CopyElement<T>{*this}); });
}

}  // namespace backreel::detail

#include "core/kernels/visit_dtype.h"
#include "cuda/primitives/launch.cuh"
#include "ops/attention/kv_cache_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread copies one element. Its divisions are done while the previous kernel runs.
template <class T>
__global__ void append_elements(const __grid_constant__ AppendToCacheParams params,
                                unsigned blocks_of_first) {
  ptx::pdl_launch_dependents();  // Attention has much to do before its own wait.
  const bool is_first = blockIdx.x < blocks_of_first;
  const CacheAppend& append = params.appends[is_first ? 0 : 1];
  const int64_t i = thread_index() - (is_first ? 0 : int64_t{blocks_of_first} * kBlockThreads);
  if (i >= append.rows() * append.width) return;
  const auto row = append.locate<T>(i / append.width);
  const int64_t column = i % append.width;
  ptx::pdl_wait();
  const T value = row.from[column * append.x.strides[3]];
  if (T* const to = append.destination(row)) to[column * append.cache.strides[3]] = value;
}

}  // namespace

void AppendToCacheParams::run(Gpu device) const {
  const auto blocks = [this](int which) {
    return divide_up(appends[which].rows() * appends[which].width, kBlockThreads);
  };
  visit_bits(dtype, [&]<class T>() {
    launch_grid(device, {.blocks = blocks(0) + blocks(1), .pdl = true}, append_elements<T>, *this, blocks(0));
  });
}

}  // namespace backreel::detail

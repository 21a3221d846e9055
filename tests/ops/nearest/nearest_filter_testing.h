#pragma once

#include "cuda/nearest/plan.h"
#include "tests/ops/nearest/knn_testing.h"

#ifdef BACKREEL_TESTS_HAVE_CUDA
#include <cuda_runtime_api.h>
#endif

// For tests that force the filter of `nearest` and `knn`, or look into its scratch memory.
namespace backreel::testing {

inline void with_each_filter(const std::function<void()>& body) {
  using detail::KernelChoice;
  for (const KernelChoice choice : {KernelChoice::portable, KernelChoice::tuned}) {
    INFO((choice == KernelChoice::portable ? "portable filter" : "tuned filter"));
    const detail::Override forced(detail::kernel_override.choice, choice);
    body();
  }
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
template <class T>
std::vector<T> download(const T* source, int64_t count) {
  std::vector<T> values(count);
  REQUIRE(cudaMemcpy(values.data(), source, count * sizeof(T), cudaMemcpyDeviceToHost) == cudaSuccess);
  return values;
}

// Searches, and calls `inspect` once the kernels are done.
inline void inspect_search(const std::function<void(const detail::gpu::nearest::FilterParams&)>& inspect,
                           const Tensor& x, const Tensor& y, int64_t k = 1, const KnnOptions& options = {}) {
  bool was_filtered = false;
  static std::function<void(const void*)> after_launches;
  after_launches = [&](const void* filter) {
    was_filtered = true;
    synchronize(x.device());
    inspect(*static_cast<const detail::gpu::nearest::FilterParams*>(filter));
  };
  const detail::Override watched(detail::kernel_override.inspect,
                                 [](const void* params) { after_launches(params); });
  static_cast<void>(knn(x, y, k, options));
  REQUIRE(was_filtered);
}

inline detail::gpu::nearest::FallbackCounts fallback_counts(
    const detail::gpu::nearest::FilterParams& filter) {
  return download(filter.fallback.counts, 1)[0];
}
#endif

}  // namespace backreel::testing

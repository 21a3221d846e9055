#include "cumsum_kernel.h"
#include "launch.cuh"

// The axis is cut into chunks, and a thread takes one column of one chunk. A first pass gives each chunk's
// total. Their running sums, by this same kernel, are where the threads of the second pass start.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int64_t kChunk = 32;

template <class T>
struct SumChunk {
  using Total = CumsumKernel::Total<T>;

  CumsumKernel kernel;
  int64_t chunks;
  Total* totals;  // [outer, chunks, inner].
  bool is_first_pass;

  __device__ void operator()(int64_t i) const {
    const int64_t chunk = i / kernel.inner % chunks;
    const int64_t first = chunk * kChunk;
    const int64_t start = kernel.offset(i / kernel.inner / chunks, first, i % kernel.inner);
    const int64_t stride = kernel.reversed ? -kernel.inner : kernel.inner;
    Total total = is_first_pass || chunk == 0 ? 0 : totals[i - kernel.inner];
    for (int64_t step = 0; step < kChunk && first + step < kernel.length; ++step) {
      total += widen(static_cast<const T*>(kernel.in)[start + (step * stride)]);
      if (!is_first_pass) static_cast<T*>(kernel.out)[start + (step * stride)] = convert<T>(total);
    }
    if (is_first_pass) totals[i] = total;
  }
};

}  // namespace

void CumsumKernel::run(Gpu device) const {
  const int64_t chunks = divide_up(length, kChunk);
  const int64_t threads = outer * chunks * inner;
  visit([&]<class T>() {
    const Scratch<Total<T>> totals(device, chunks > 1 ? threads : 0);
    if (chunks > 1) {
      launch_for_each(device, threads, SumChunk<T>{*this, chunks, totals.data(), true});
      CumsumKernel{dtype_of<Total<T>>(), outer, chunks, inner, false, totals.data(), totals.data()}.run(
          device);
    }
    launch_for_each(device, threads, SumChunk<T>{*this, chunks, totals.data(), false});
  });
}

}  // namespace backreel::detail

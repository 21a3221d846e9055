#include "cuda/primitives/launch.cuh"
#include "ops/reduce/cumsum_params.h"

// Reduce-then-scan. The axis is split into chunks, and a thread takes one column of one chunk. The first pass
// sums each chunk, a recursive call scans those sums, and the second pass scans each chunk from its prefix.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int64_t kChunk = 32;
// Elements that are loaded together. The output may be the input, so no load can pass a store by itself.
constexpr int kBatch = 8;

template <class T>
struct SumChunk {
  using Total = CumsumParams::Total<T>;

  CumsumParams params;
  int64_t chunks;
  Total* totals;  // [outer, chunks, inner].
  bool is_first_pass;

  __device__ void operator()(int64_t i) const {
    const int64_t chunk = i / params.inner % chunks;
    const int64_t first = chunk * kChunk;
    const int64_t start = params.offset(i / params.inner / chunks, first, i % params.inner);
    const int64_t stride = params.reversed ? -params.inner : params.inner;
    Total total = is_first_pass || chunk == 0 ? 0 : totals[i - params.inner];
    const auto steps = static_cast<int>(std::min(int64_t{kChunk}, params.length - first));
#pragma unroll 1
    for (int done = 0; done < steps; done += kBatch) {
      T batch[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        batch[j] = static_cast<const T*>(params.in)[start + (min(done + j, steps - 1) * stride)];
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (done + j >= steps) break;
        total += widen(batch[j]);
        if (!is_first_pass) static_cast<T*>(params.out)[start + ((done + j) * stride)] = convert<T>(total);
      }
    }
    if (is_first_pass) totals[i] = total;
  }
};

}  // namespace

void CumsumParams::run(Gpu device) const {
  const int64_t chunks = divide_up(length, kChunk);
  const int64_t threads = outer * chunks * inner;
  visit([&]<class T>() {
    const Scratch<Total<T>> totals(device, chunks > 1 ? threads : 0);
    if (chunks > 1) {
      launch_for_each(device, threads, SumChunk<T>{*this, chunks, totals.data(), true});
      CumsumParams{dtype_of<Total<T>>(), outer, chunks, inner, false, totals.data(), totals.data()}.run(
          device);
    }
    launch_for_each(device, threads, SumChunk<T>{*this, chunks, totals.data(), false});
  });
}

}  // namespace backreel::detail

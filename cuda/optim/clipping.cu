#include "cuda/optim/tensor_list.cuh"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"
#include "ops/optim/clipping_params.h"

// In both kernels a warp takes one chunk of the TensorList.
namespace backreel::detail {
namespace {

using namespace gpu;

struct SumChunkSquares {
  SumSquaresParams params;

  template <class T>
  static __device__ double sum(const ListedGradient& grad, Range range, double scale) {
    double total = 0;
    const bool vectorize = is_aligned(grad.data, kListVector * sizeof(T));
    for_each_vector<kWarpThreads, 8>(range, vectorize, [&]<int Count>(int64_t first) {
      const auto values = static_cast<const Pack<T, Count>*>(grad.data)[first / Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const double value = widen(values[i]) * scale;
        total = fma(value, value, total);
      }
    });
    return warp_reduce<kWarpThreads>(total, [](double a, double b) { return a + b; });
  }

  __device__ void operator()(int64_t i) const {
    const int64_t chunk = i / kWarpThreads;
    const ListedGradient grad = params.entry_of(chunk);
    grad.visit([&]<class T>() {
      const SumOfSquares squares = SumOfSquares::from(
          [&](double scale) { return sum<T>(grad, params.elements_of(grad, chunk), scale); });
      if (lane_index() == 0) params.by_chunk[chunk] = squares;
    });
  }
};

struct ScaleChunks {
  ClipParams params;

  __device__ void operator()(int64_t i) const {
    if (i == 0) *params.clipping.norm = params.clipping.total->norm();
    const double factor = params.clipping.factor();
    if (factor == 1) return;
    const int64_t chunk = i / kWarpThreads;
    const ListedGradient grad = params.entry_of(chunk);
    grad.visit([&]<class T>() {
      const Range range = params.elements_of(grad, chunk);
      const bool vectorize = is_aligned(grad.data, kListVector * sizeof(T));
      for_each_vector<kWarpThreads, 4>(range, vectorize, [&]<int Count>(int64_t first) {
        T* vector = static_cast<T*>(grad.data) + first;
        auto values = load_widened<Count>(vector);
#pragma unroll
        for (int n = 0; n < Count; ++n) values[n] = static_cast<Wide<T>>(values[n] * factor);
        store_rounded(vector, values);
      });
    });
  }
};

}  // namespace

void SumSquaresParams::run(Gpu device) const {
  launch_for_each(device, chunks * kWarpThreads, SumChunkSquares{*this});
}

void ClipParams::run(Gpu device) const { launch_for_each(device, chunks * kWarpThreads, ScaleChunks{*this}); }

}  // namespace backreel::detail

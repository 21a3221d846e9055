#include "cuda/gemm/gemv.cuh"

#include "cuda/gemm/launchers.h"
#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"

// A warp takes one element of the result. Warps that are next to each other take the same row of weights for
// different rows of a, so that it is read from memory once.
namespace backreel::detail::gpu {
namespace {

constexpr int kWarps = kBlockThreads / kWarpThreads;

template <class T, class Out>
__global__ void __launch_bounds__(kBlockThreads, 4)
    gemv(const __grid_constant__ MatmulParams params, const Divisor by_m) {
  const int64_t index = (int64_t{blockIdx.x} * kWarps) + uniform_warp_index();
  const int64_t column = by_m.quotient(index);
  const int64_t row = index - (column * params.m);
  if (column >= params.n) return;
  const T* const weights = static_cast<const T*>(params.b.data) + (column * params.b.leading_stride);
  const T* const vector = static_cast<const T*>(params.a.data) + (row * params.a.leading_stride);
  const auto length = static_cast<int>(params.k);
  // The weights arrive while the previous kernel runs.
  if (row == 0 && column * length * sizeof(T) < kMaxPrefetchBytes) prefetch_row(weights, length);
  pdl_sync();

  const int64_t offset = (row * params.n) + column;
  const bool stores = lane_index() == 0;
  Out addend{};
  if (stores && params.addend != nullptr) addend = static_cast<const Out*>(params.addend)[offset];
  const Wide<T> product = dot_products<T>({weights}, vector, length)[0];
  if (stores) static_cast<Out*>(params.out)[offset] = convert<Out>(product + widen(addend));
}

}  // namespace

void launch_gemv(Gpu device, const MatmulParams& params) {
  visit_float(params.dtype, [&]<class T>() {
    launch_grid(device, {.blocks = divide_up(params.m * params.n, kWarps), .pdl = true},
                params.out_dtype == params.dtype ? gemv<T, T> : gemv<T, Wide<T>>, params, Divisor(params.m));
  });
}

}  // namespace backreel::detail::gpu

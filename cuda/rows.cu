#include <bit>

#include "cross_entropy_kernel.h"
#include "launch.cuh"
#include "rms_norm_kernel.h"
#include "softmax_kernel.h"
#include "warp.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

// The threads that share a row: a power of two within one warp, or the whole block.
struct Team {
  int64_t width;
  int size;

  static Team for_width(int64_t width) {
    constexpr int64_t kWidestForWarp = 1024;
    const auto lanes = static_cast<unsigned>(std::min<int64_t>(width, kWarpThreads));
    return {width, width > kWidestForWarp ? kBlockThreads : static_cast<int>(std::bit_ceil(lanes))};
  }

  __device__ int member() const { return threadIdx.x & (size - 1); }
  __device__ bool is_leader() const { return member() == 0; }

  template <class Body>
  __device__ void for_each(const Body& body) const {
#pragma unroll 4
    for (int64_t i = member(); i < width; i += size) body(i);
  }

  template <class Term>
  __device__ double sum(const Term& term) const {
    double total = 0;
    for_each([&](int64_t i) { total += term(i); });
    return combine(total, [](double a, double b) { return a + b; });
  }

  template <class Term>
  __device__ auto max(const Term& term) const {
    using T = decltype(term(0));
    T peak = -std::numeric_limits<T>::infinity();
    for_each([&](int64_t i) { peak = fmax(peak, term(i)); });
    return combine(peak, [](T a, T b) { return fmax(a, b); });
  }

  // `merge` commutes, so every member ends with the same bits.
  template <class T, class Merge>
  __device__ T combine(T value, const Merge& merge) const {
    const int lanes = min(size, kWarpThreads);
    const unsigned team_mask = kWholeWarp >> (kWarpThreads - lanes) << (lane_index() & -lanes);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value = merge(value, __shfl_xor_sync(team_mask, value, distance));
    }
    if (size <= kWarpThreads) return value;

    __shared__ T by_warp[kBlockThreads / kWarpThreads];
    __syncthreads();  // The last combine may still be reading.
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    value = by_warp[0];
    for (int warp = 1; warp < kBlockThreads / kWarpThreads; ++warp) value = merge(value, by_warp[warp]);
    return value;
  }
};

template <class Function>
__global__ void __launch_bounds__(kBlockThreads)
    team_per_row(const Function function, Team team, int64_t rows) {
  const int64_t row = thread_index() / team.size;
  if (row < rows) function(team, row);
}

}  // namespace

template <class Family>
void RowKernel<Family>::run(Gpu device) const {
  const Team team = Team::for_width(width);
  visit([&]<class Typed>(const Typed& function) {
    launch_grid(device, thread_for_each(rows * team.size), team_per_row<Typed>, function, team, rows);
  });
}

template void RowKernel<Softmax>::run(Gpu) const;
template void RowKernel<SoftmaxGradient>::run(Gpu) const;
template void RowKernel<CrossEntropy>::run(Gpu) const;
template void RowKernel<CrossEntropyGradient>::run(Gpu) const;
template void RowKernel<RmsNorm>::run(Gpu) const;
template void RowKernel<RmsNormGradient>::run(Gpu) const;

}  // namespace backreel::detail

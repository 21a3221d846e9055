#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "ops/nearest/kmeans_step_params.h"

// A launch for each of MeansParams' three passes. A thread takes some columns of a run, or one of a group or
// a cluster.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int64_t kRunLength = MeansParams::kRunLength;

struct Pass {
  MeansParams params;
  double* first_runs;  // [clusters, features]
  Divisor per_row;     // Threads.

  // This thread's.
  __device__ int64_t item() const { return per_row.quotient(thread_index()); }
  __device__ int64_t rank() const { return per_row.remainder(thread_index()); }

  template <class T>
  __device__ const T* member(int64_t position) const {
    return static_cast<const T*>(params.x) + (params.members.rows[position] * params.features);
  }

  // The clusters' first runs come before all later ones.
  __device__ MeansParams::Piece run() const {
    if (item() >= params.members.clusters) {
      return params.later_piece(item() - params.members.clusters, kRunLength);
    }
    const Range members = params.members.positions_of(item());
    return {MeansParams::first_piece(members, kRunLength), members.begin};
  }

  // Adds the sums of all the pieces of `whole` but its first.
  __device__ double add_later_pieces(double sum, Range whole, int64_t length) const {
    constexpr int kUnroll = 16;
#pragma unroll 1
    for (int64_t first = whole.begin + length; first < whole.end; first += kUnroll * length) {
      double terms[kUnroll] = {};
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
        if (const int64_t position = first + (n * length); position < whole.end) {
          terms[n] = params.sums_at(position)[rank()];
        }
      }
#pragma unroll
      for (const double term : terms) sum += term;
    }
    return sum;
  }
};

// The launch bounds leave each kernel the registers to keep all its loads in flight.
template <class T, int Count>
__global__ void __launch_bounds__(kBlockThreads, Count == 1 ? 4 : 3)
    sum_runs(const __grid_constant__ Pass pass) {
  constexpr int kUnroll = Count == 1 ? 16 : 8;
  using Columns = Pack<T, Count>;
  pdl_sync();
  const MeansParams::Piece run = pass.run();
  if (run.positions.size() <= 0) return;
  const int64_t column = pass.rank() * Count;
  const auto load = [&](int64_t position) {
    return *reinterpret_cast<const Columns*>(pass.member<T>(position) + column);
  };
  const Columns pivot = load(run.pivot);
  Pack<double, Count> sums{};
#pragma unroll 1
  for (int64_t first = run.positions.begin; first < run.positions.end; first += kUnroll) {
    // The pivot pads the run, since its differences are 0.
    Columns terms[kUnroll];
#pragma unroll
    for (int n = 0; n < kUnroll; ++n) terms[n] = load(first + n < run.positions.end ? first + n : run.pivot);
#pragma unroll
    for (int n = 0; n < kUnroll; ++n) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += convert<double>(terms[n][i]) - convert<double>(pivot[i]);
    }
  }
  double* out = run.positions.begin == run.pivot ? pass.first_runs + (pass.item() * pass.params.features)
                                                 : pass.params.sums_at(run.positions.begin);
  *reinterpret_cast<Pack<double, Count>*>(out + column) = sums;
}

__global__ void __launch_bounds__(kBlockThreads, 3) sum_later_groups(const __grid_constant__ Pass pass) {
  pdl_sync();
  const Range group = pass.params.later_piece(pass.item(), pass.params.group_length()).positions;
  if (group.size() <= 0) return;
  double& sum = pass.params.sums_at(group.begin)[pass.rank()];
  sum = pass.add_later_pieces(sum, group, kRunLength);
}

// Returns whether this thread's column changed.
template <class T>
__device__ bool move_centre(const Pass& pass) {
  const MeansParams& params = pass.params;
  const Range members = params.members.positions_of(pass.item());
  if (members.size() == 0) return false;
  T& centre = static_cast<T*>(params.centres)[thread_index()];
  const T before = centre;
  const T pivot = pass.member<T>(members.begin)[pass.rank()];
  double sum = pass.first_runs[thread_index()];
  sum = pass.add_later_pieces(sum, MeansParams::first_piece(members, params.group_length()), kRunLength);
  sum = pass.add_later_pieces(sum, members, params.group_length());
  centre = convert<T>(convert<double>(pivot) + (sum / static_cast<double>(members.size())));
  return widen(centre) != widen(before);
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, 4) move_centres(const __grid_constant__ Pass pass) {
  pdl_sync();
  const bool moved = pass.item() < pass.params.members.clusters && move_centre<T>(pass);
  if (__syncthreads_or(moved) != 0 && threadIdx.x == 0) *pass.params.last_move = pass.params.step;
}

}  // namespace

void MeansParams::run(Gpu device) const {
  const Scratch<double> first_runs(device, members.clusters * features);
  const auto launch = [&](auto kernel, int64_t items, int64_t per_row) {
    launch_grid(device, {.blocks = divide_up(items * per_row, kBlockThreads), .pdl = true}, kernel,
                Pass{*this, first_runs.data(), Divisor(per_row)});
  };
  visit_float(dtype, [&]<class T>() {
    // The sums of a whole pack of 16-bit elements would take too many registers.
    constexpr int kCount = std::min(Pack<T>::kCount, 4);
    const bool has_vectors = features % kCount == 0 && is_aligned(x, kCount * sizeof(T));
    launch(has_vectors ? sum_runs<T, kCount> : sum_runs<T, 1>, members.clusters + later_pieces(kRunLength),
           has_vectors ? features / kCount : features);
    launch(sum_later_groups, later_pieces(group_length()), features);
    launch(move_centres<T>, members.clusters, features);
  });
}

}  // namespace backreel::detail

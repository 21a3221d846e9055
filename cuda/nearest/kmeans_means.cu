#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "ops/nearest/kmeans_step_params.h"

// A launch for each of MeansParams' three passes. A thread takes one vector of columns of a run, a group or
// a cluster. The first pass sums the clusters' first runs too, so that one kernel reads all of x.
namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int64_t kRunLength = MeansParams::kRunLength;

template <int Count>
struct Vectors {
  using Sums = Pack<double, Count>;
  static constexpr int kUnroll = Count == 1 ? 16 : 8;  // Loads in flight for each thread.

  MeansParams params;
  Divisor per_row;
  double* first_runs;  // The sum of each cluster's.

  Grid grid_for(int64_t items) const {
    return {.blocks = divide_up(items * (params.features / Count), kBlockThreads), .pdl = true};
  }

  // This thread's.
  __device__ int64_t item() const { return per_row.quotient(thread_index()); }
  __device__ int64_t column() const { return per_row.remainder(thread_index()) * Count; }

  __device__ Sums& sums_at(int64_t position) const {
    return *reinterpret_cast<Sums*>(params.sums_at(position) + column());
  }

  __device__ Sums& first_run_of(int64_t cluster) const {
    return *reinterpret_cast<Sums*>(first_runs + (cluster * params.features) + column());
  }

  template <class T>
  __device__ Pack<T, Count> load_member(int64_t position) const {
    const int64_t row = params.members.rows[position];
    return *reinterpret_cast<const Pack<T, Count>*>(static_cast<const T*>(params.x) +
                                                    (row * params.features) + column());
  }

  // The pivot pads the run, since its differences are 0.
  template <class T>
  __device__ Sums sum_run(const MeansParams::Piece& run) const {
    const Pack<T, Count> pivot = load_member<T>(run.pivot);
    Sums sums{};
#pragma unroll 1
    for (int64_t first = run.positions.begin; first < run.positions.end; first += kUnroll) {
      Pack<T, Count> terms[kUnroll];
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
        terms[n] = load_member<T>(first + n < run.positions.end ? first + n : run.pivot);
      }
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] += convert<double>(terms[n][i]) - convert<double>(pivot[i]);
      }
    }
    return sums;
  }

  // Adds the sums of all the pieces of `whole` but its first.
  __device__ Sums add_later_pieces(Sums sums, Range whole, int64_t length) const {
#pragma unroll 1
    for (int64_t first = whole.begin + length; first < whole.end; first += kUnroll * length) {
      Sums terms[kUnroll] = {};
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
        if (const int64_t position = first + (n * length); position < whole.end) {
          terms[n] = sums_at(position);
        }
      }
#pragma unroll
      for (int n = 0; n < kUnroll; ++n) {
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] += terms[n][i];
      }
    }
    return sums;
  }

  // Returns whether these columns changed.
  template <class T>
  __device__ bool move_centre(int64_t cluster) const {
    auto& centre = *reinterpret_cast<Pack<T, Count>*>(static_cast<T*>(params.centres) +
                                                      (cluster * params.features) + column());
    const Pack<T, Count> before = centre;
    const Range members = params.members.positions_of(cluster);
    if (members.size() == 0) return false;
    const int64_t group_length = params.group_length();
    Pack<T, Count> mean = load_member<T>(members.begin);
    Sums sums =
        add_later_pieces(first_run_of(cluster), MeansParams::first_piece(members, group_length), kRunLength);
    sums = add_later_pieces(sums, members, group_length);
    bool moved = false;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      mean[i] = convert<T>(convert<double>(mean[i]) + (sums[i] / static_cast<double>(members.size())));
      moved |= widen(mean[i]) != widen(before[i]);
    }
    centre = mean;
    return moved;
  }
};

// The launch bounds leave each kernel the registers to keep all its loads in flight.
template <class T, int Count>
__global__ void __launch_bounds__(kBlockThreads, Count == 1 ? 4 : 3)
    sum_runs(const __grid_constant__ Vectors<Count> vectors) {
  pdl_sync();
  const MeansParams& params = vectors.params;
  const int64_t later = vectors.item() - params.members.clusters;
  const Range members = later < 0 ? params.members.positions_of(vectors.item()) : Range{};
  const MeansParams::Piece run =
      later < 0 ? MeansParams::Piece{MeansParams::first_piece(members, kRunLength), members.begin}
                : params.later_piece(later, kRunLength);
  if (run.positions.size() <= 0) return;
  (later < 0 ? vectors.first_run_of(vectors.item()) : vectors.sums_at(run.positions.begin)) =
      vectors.template sum_run<T>(run);
}

__global__ void __launch_bounds__(kBlockThreads, 3)
    sum_later_groups(const __grid_constant__ Vectors<1> vectors) {
  pdl_sync();
  const Range group = vectors.params.later_piece(vectors.item(), vectors.params.group_length()).positions;
  if (group.size() <= 0) return;
  vectors.sums_at(group.begin) = vectors.add_later_pieces(vectors.sums_at(group.begin), group, kRunLength);
}

template <class T, int Count>
__global__ void __launch_bounds__(kBlockThreads, Count == 1 ? 4 : 2)
    move_centres(const __grid_constant__ Vectors<Count> vectors) {
  pdl_sync();
  const MeansParams& params = vectors.params;
  const int64_t cluster = vectors.item();
  const bool moved = cluster < params.members.clusters && vectors.template move_centre<T>(cluster);
  if (__syncthreads_or(moved) != 0 && threadIdx.x == 0) *params.last_move = params.step;
}

template <class T, int Count>
void launch_means(Gpu device, const MeansParams& params) {
  const Scratch<double> first_runs(device, params.members.clusters * params.features);
  const Vectors<Count> vectors{params, Divisor(params.features / Count), first_runs.data()};
  const Vectors<1> columns{params, Divisor(params.features), nullptr};
  launch_grid(device, vectors.grid_for(params.members.clusters + params.later_pieces(kRunLength)),
              sum_runs<T, Count>, vectors);
  launch_grid(device, columns.grid_for(params.later_pieces(params.group_length())), sum_later_groups,
              columns);
  launch_grid(device, vectors.grid_for(params.members.clusters), move_centres<T, Count>, vectors);
}

}  // namespace

void MeansParams::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    // The sums of a whole pack of 16-bit elements would take too many registers.
    constexpr int kCount = std::min(Pack<T>::kCount, 4);
    const bool has_vectors = features % kCount == 0 && is_aligned(x, kCount * sizeof(T));
    has_vectors ? launch_means<T, kCount>(device, *this) : launch_means<T, 1>(device, *this);
  });
}

}  // namespace backreel::detail

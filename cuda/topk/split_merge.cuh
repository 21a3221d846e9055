#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/topk/row_set.cuh"
#include "cuda/topk/totals.h"

// How the blocks that share a bundle bring their candidates together. None waits for another: each leaves its
// own in global memory, and the last to end collects them all.
namespace backreel::detail::gpu::selection {

struct PieceLists {
  // By bundle, row and piece.
  Candidate* candidates;
  int* counts;
  unsigned* arrivals;  // By bundle.
};

template <int Threads, int Width>
class Pieces {
 public:
  __device__ Pieces(const PieceLists& lists, const LongRowsPlan& plan, int bundle_index)
      : lists_(lists), plan_(plan), bundle_index_(bundle_index) {}

  // Returns whether all other pieces are in.
  __device__ bool hand_in(Bundle<Threads, Width>& bundle, int piece) const {
    for (int row = 0; row < bundle.rows(); ++row) {
      const Candidates best = bundle.drop_losers(row);
      for (int i = threadIdx.x; i < best.count; i += Threads) list(row, piece)[i] = best[i];
      if (threadIdx.x == 0) lists_.counts[list_index(row, piece)] = best.count;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      // Through the barriers, this orders the whole block's accesses.
      workspace<Threads>().is_last_piece = ptx::arrive_is_last(lists_.arrivals + bundle_index_, plan_.pieces);
    }
    __syncthreads();
    return workspace<Threads>().is_last_piece;
  }

  // Makes the lists of all pieces the bundle's candidates. End to end, they are in order of position.
  __device__ void collect(Bundle<Threads, Width>& bundle) const {
    for (int row = 0; row < bundle.rows(); ++row) {
      const int total = find_starts(row);
      bundle.set_count(row, 0);
      for (int taken = 0; taken < total;) {
        const Candidates held = bundle.drop_losers(row);
        const int count = min(total - taken, plan_.capacity - held.count);
        copy(row, taken, count, held.data() + held.count);
        bundle.set_count(row, held.count + count);
        taken += count;
        __syncthreads();
      }
    }
  }

 private:
  __device__ int list_index(int row, int piece) const {
    return (((bundle_index_ * Width) + row) * plan_.pieces) + piece;
  }
  __device__ Candidate* list(int row, int piece) const {
    return lists_.candidates + (list_index(row, piece) * plan_.most_winners);
  }

  // Notes where each list starts among all of a row's, and returns their total length.
  __device__ int find_starts(int row) const {
    const int piece = static_cast<int>(threadIdx.x);
    const int count = piece < plan_.pieces ? __ldcg(lists_.counts + list_index(row, piece)) : 0;
    const Totals totals = workspace<Threads>().select.sum_over_threads(count);
    if (piece <= plan_.pieces) workspace<Threads>().piece_starts[piece] = totals.earlier;
    __syncthreads();
    return static_cast<int>(totals.all);
  }

  // Asynchronous copies let all of a thread's loads be in flight at once.
  __device__ void copy(int row, int first, int count, Candidate* destination) const {
    const uint32_t* starts = workspace<Threads>().piece_starts;
    for (int piece = warp_index(); piece < plan_.pieces; piece += Threads / kWarpThreads) {
      const int start = static_cast<int>(starts[piece]) - first;
      const int end = min(static_cast<int>(starts[piece + 1]) - first, count);
      const Candidate* source = list(row, piece) - start;
      for (int i = max(start, 0) + lane_index(); i < end; i += kWarpThreads) {
        ptx::cp_async_small<sizeof(Candidate)>(ptx::shared_address(destination + i), source + i);
      }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  const PieceLists& lists_;
  const LongRowsPlan& plan_;
  int bundle_index_;
};

}  // namespace backreel::detail::gpu::selection

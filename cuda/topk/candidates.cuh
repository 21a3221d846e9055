#pragma once

#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/radix_select.cuh"

// What a block of the long-row kernel keeps in shared memory. The whole block calls each function here.
namespace backreel::detail::gpu::selection {

struct alignas(8) Candidate {
  float score;
  uint32_t position;
};
static_assert(sizeof(Candidate) == LongRowsPlan::kCandidateBytes);

template <int Threads>
struct Workspace {
  RadixSelect<uint32_t, Threads, 11> select;
  // Batches take the two in turn, so that one barrier a batch is enough.
  uint32_t warp_counts[2][LongRowsPlan::kWidestBundle * Threads / kWarpThreads];
  uint32_t piece_starts[LongRowsPlan::kMaxPieces + 1];
  bool is_last_piece;
};

__device__ inline std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte shared[];
  return shared;
}

template <int Threads>
__device__ Workspace<Threads>& workspace() {
  static_assert(sizeof(Workspace<Threads>) <= LongRowsPlan::kWorkspaceBytes);
  return *reinterpret_cast<Workspace<Threads>*>(shared_memory());
}

// The scores of one row that may yet win, in ascending position.
struct Candidates {
  static constexpr int kInFlight = 4;

  int first_slot;  // A pointer would lose its address space in a call.
  int count;
  bool largest;
  int idle_bits;

  __device__ Candidate* data() const {
    return reinterpret_cast<Candidate*>(shared_memory() + LongRowsPlan::kWorkspaceBytes) + first_slot;
  }
  __device__ int size() const { return count; }
  __device__ Candidate operator[](int i) const { return data()[i]; }
  __device__ uint32_t key(Candidate candidate) const { return rank_key(candidate.score, largest); }
};

// These two are called from several places. One copy of each stays in the instruction cache.
template <int Threads>
__device__ __noinline__ Cut<uint32_t> find_cut(Candidates candidates, int k) {
  return workspace<Threads>().select.find_cut(
      candidates, {0, 32, static_cast<uint32_t>(k), static_cast<uint32_t>(candidates.count)},
      candidates.idle_bits);
}

// Moves the best k to the front, in their order. Returns a key that a later score must reach to join them.
template <int Threads>
__device__ __noinline__ int64_t keep_best(Candidates candidates, int k) {
  const Cut<uint32_t> cut = find_cut<Threads>(candidates, k);
  workspace<Threads>().select.list_winners(
      candidates, cut,
      [&](uint32_t slot, int /*index*/, Candidate winner) { candidates.data()[slot] = winner; });
  // If a tie has lost already, so will every later one.
  return (int64_t{cut.prefix} + (cut.ties < cut.equal ? 1 : 0)) << cut.ignored_bits;
}

}  // namespace backreel::detail::gpu::selection

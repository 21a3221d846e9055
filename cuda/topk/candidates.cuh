#pragma once

#include "cuda/topk/long_rows_plan.h"
#include "cuda/topk/radix_select.cuh"

// What a block of the long-row kernel keeps in shared memory. The whole block calls each function here.
namespace backreel::detail::gpu::topk {

struct alignas(8) Candidate {
  float score;
  uint32_t position;
};
static_assert(sizeof(Candidate) == LongRowsPlan::kCandidateBytes);

template <int Threads>
struct Workspace {
  RadixSelect<uint32_t, Threads, 11> select;
  // Double-buffered, so that one barrier per batch is enough.
  uint32_t warp_counts[2][LongRowsPlan::kMaxWidth * Threads / kWarpThreads];
  uint32_t part_starts[LongRowsPlan::kMaxParts + 1];
  bool is_last_part;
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

// The scores of one row that may be in its top k, in ascending position.
struct Candidates {
  static constexpr int kInFlight = 4;
  static constexpr bool kIsGlobal = false;

  int first_slot;  // A pointer would lose its address space in a call.
  int count;
  bool largest;
  int unused_bits;

  __device__ Candidate* data() const {
    return reinterpret_cast<Candidate*>(shared_memory() + LongRowsPlan::kWorkspaceBytes) + first_slot;
  }
  __device__ int size() const { return count; }
  __device__ Candidate operator[](int i) const { return data()[i]; }
  __device__ uint32_t key(Candidate candidate) const { return rank_key(candidate.score, largest); }
};

// These two have several callers. They are not inlined, so that they stay in the instruction cache.
template <int Threads>
__device__ __noinline__ Cutoff<uint32_t> find_cutoff(Candidates candidates, int k) {
  return workspace<Threads>().select.find_cutoff(
      candidates, {0, 32, static_cast<uint32_t>(k), static_cast<uint32_t>(candidates.count)},
      candidates.unused_bits);
}

// Compacts the best k to the front, stably. Returns the key that a later score must reach to join them.
template <int Threads>
__device__ __noinline__ int64_t keep_best(Candidates candidates, int k) {
  const Cutoff<uint32_t> cutoff = find_cutoff<Threads>(candidates, k);
  workspace<Threads>().select.compact(candidates, cutoff, [&](uint32_t slot, int /*index*/, Candidate kept) {
    candidates.data()[slot] = kept;
  });
  // If a tie was dropped, every later one would be too.
  return (int64_t{cutoff.prefix} + (cutoff.ties < cutoff.equal ? 1 : 0)) << cutoff.open_bits;
}

}  // namespace backreel::detail::gpu::topk

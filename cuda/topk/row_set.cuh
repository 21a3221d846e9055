#pragma once

#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/candidates.cuh"

namespace backreel::detail::gpu::selection {

// Pads the answers to k. The candidates are spent afterwards.
template <int Threads>
__device__ void write_answers(const Candidates& winners, const TopKParams::Answers& answers, int64_t k,
                              bool best_first) {
  const Team block{static_cast<int>(threadIdx.x), Threads};
  if (best_first) {
    static_assert(sizeof(Candidate) == sizeof(Ranked<uint32_t>));
    auto* room = reinterpret_cast<Ranked<uint32_t>*>(winners.data());
    const auto item = [&](int i) {
      const auto winner = bits_as<Candidate>(room[i]);
      return Ranked<uint32_t>::of(winners.key(winner), winner.position);
    };
    list_best_first(
        room, winners.count, item, block, [] { __syncthreads(); },
        [&](int rank, uint32_t position) { answers.set(rank, position); });
  } else {
    for (int i = block.member; i < winners.count; i += block.size) answers.set(i, winners[i].position);
  }
#pragma unroll 1
  for (int64_t slot = winners.count + block.member; slot < k; slot += block.size) answers.set(slot, -1);
}

// The rows that a block works on together, and their candidates: `Width` adjacent groups of one query, whose
// scores share cache lines. Lanes are dealt to the rows in turn. A thread counts for its own row, so every
// warp knows the counts of all.
template <int Threads, int Width>
class Bundle {
 public:
  __device__ Bundle(const TopKParams& params, const LongRowsPlan& plan, uint32_t index)
      : params_(params),
        capacity_(plan.capacity),
        index_(index),
        k_(static_cast<int>(min(params.k, window().size()))) {}

  __device__ static int own_row() { return lane_index() % Width; }

  // Worked out anew each time, since registers are scarce and it is seldom needed.
  __device__ TopKParams::Row row(int i) const {
    if (params_.inner <= Width) return {index_, i};
    const auto per_query = static_cast<uint32_t>(divide_up(params_.inner, Width));
    return {index_ / per_query, (int64_t{index_ % per_query} * Width) + i};
  }
  // A query's last bundle may lack some.
  __device__ int rows() const {
    return Width == 1 ? 1 : static_cast<int>(min(int64_t{Width}, params_.inner - row(0).group));
  }
  __device__ Range window() const { return params_.window(row(0)); }
  // Without the padding.
  __device__ int k() const { return k_; }
  __device__ int capacity() const { return capacity_; }

  // It includes candidates that found no room, until room is made.
  __device__ int& own_count() { return count_; }
  __device__ void set_count(int row, int count) {
    if (row == own_row()) count_ = count;
  }

  __device__ Candidates candidates(int row, int count) const {
    return {row * capacity_, count, params_.largest, idle_key_bits(params_.dtype)};
  }

  // Then the candidates prove nothing.
  __device__ bool has_too_few() const { return __any_sync(kWholeWarp, own_row() < rows() && count_ < k_); }

  // Leaves a row k candidates at most.
  __device__ Candidates drop_losers(int row) {
    const int count = from_lane(count_, row);
    if (count > k_) {
      keep_best<Threads>(candidates(row, count), k_);
      set_count(row, k_);
    }
    return candidates(row, min(count, k_));
  }

  __device__ void answer() {
#pragma unroll 1
    for (int i = 0; i < rows(); ++i) {
      const Candidates winners = drop_losers(i);
      write_answers<Threads>(winners, params_.answers(row(i)), params_.k, params_.best_first);
    }
  }

 private:
  const TopKParams& params_;
  int capacity_;
  uint32_t index_;
  int k_;
  int count_ = 0;
};

}  // namespace backreel::detail::gpu::selection

#pragma once

#include "cuda/topk/bitonic_sort.cuh"
#include "cuda/topk/candidates.cuh"

namespace backreel::detail::gpu::topk {

// Pads the output to k. Sorting overwrites the candidates.
template <int Threads>
__device__ void write_output(const Candidates& selected, const TopKParams::Output& output, int64_t k,
                             bool sorted) {
  const ThreadGroup block{static_cast<int>(threadIdx.x), Threads};
  if (sorted) {
    static_assert(sizeof(Candidate) == sizeof(SortItem<uint32_t>));
    auto* items = reinterpret_cast<SortItem<uint32_t>*>(selected.data());
    const auto item = [&](int i) {
      const auto candidate = bits_as<Candidate>(items[i]);
      return SortItem<uint32_t>::of(selected.key(candidate), candidate.position);
    };
    sort_items(
        items, selected.count, item, block, [] { __syncthreads(); },
        [&](int rank, uint32_t position) { output.set(rank, position); });
  } else {
    for (int i = block.thread_rank; i < selected.count; i += block.size) output.set(i, selected[i].position);
  }
#pragma unroll 1
  for (int64_t slot = selected.count + block.thread_rank; slot < k; slot += block.size) output.set(slot, -1);
}

// A block's rows and their candidates: `Width` adjacent groups of one query, whose scores share cache lines.
// Lanes are assigned to rows round-robin. A thread keeps its own row's count, so every warp has all counts.
template <int Threads, int Width>
class RowSet {
 public:
  __device__ RowSet(const TopKParams& params, const LongRowsPlan& plan, uint32_t index)
      : params_(params),
        capacity_(plan.capacity),
        index_(index),
        k_(static_cast<int>(min(params.k, window().size()))) {}

  __device__ static int own_row() { return lane_index() % Width; }

  // Recomputed on each call: it is seldom needed, and registers are scarce.
  __device__ TopKParams::Row row(int i) const {
    if (params_.inner <= Width) return {index_, i};
    const auto per_query = static_cast<uint32_t>(divide_up(params_.inner, Width));
    return {index_ / per_query, (int64_t{index_ % per_query} * Width) + i};
  }
  // A query's last row set may have fewer than `Width`.
  __device__ int rows() const {
    return Width == 1 ? 1 : static_cast<int>(min(int64_t{Width}, params_.inner - row(0).group));
  }
  __device__ Range window() const { return params_.window(row(0)); }
  // Without the padding.
  __device__ int k() const { return k_; }
  __device__ int capacity() const { return capacity_; }

  // Exceeds the capacity after an overflow, until the row is trimmed.
  __device__ int& own_count() { return count_; }
  __device__ void set_count(int row, int count) {
    if (row == own_row()) count_ = count;
  }

  __device__ Candidates candidates(int row, int count) const {
    return {row * capacity_, count, params_.largest, unused_key_bits(params_.dtype)};
  }

  // If so, the threshold was too high and the fallback must run.
  __device__ bool has_too_few() const { return __any_sync(kFullMask, own_row() < rows() && count_ < k_); }

  __device__ Candidates trim_to_k(int row) {
    const int count = warp_shuffle(count_, row);
    if (count > k_) {
      keep_best<Threads>(candidates(row, count), k_);
      set_count(row, k_);
    }
    return candidates(row, min(count, k_));
  }

  __device__ void write_rows() {
#pragma unroll 1
    for (int i = 0; i < rows(); ++i) {
      const Candidates selected = trim_to_k(i);
      write_output<Threads>(selected, params_.output(row(i)), params_.k, params_.sorted);
    }
  }

 private:
  const TopKParams& params_;
  int capacity_;
  uint32_t index_;
  int k_;
  int count_ = 0;
};

}  // namespace backreel::detail::gpu::topk

#pragma once

#include "cuda/primitives/ptx.cuh"
#include "cuda/topk/row_set.cuh"

// Merges the candidates of a split row set. No block waits: each writes its own to global memory, and the
// last to arrive merges them all.
namespace backreel::detail::gpu::topk {

struct PartLists {
  // [row set, row, part]
  Candidate* candidates;
  int* counts;
  unsigned* arrivals;  // One per row set.
};

template <int Threads, int Width>
class SplitMerge {
 public:
  __device__ SplitMerge(const PartLists& lists, const LongRowsPlan& plan, int set_index)
      : lists_(lists), plan_(plan), set_index_(set_index) {}

  // Writes this part's best k. Returns whether it was the last to arrive.
  __device__ bool publish(RowSet<Threads, Width>& row_set, int part) const {
    for (int row = 0; row < row_set.rows(); ++row) {
      const Candidates best = row_set.trim_to_k(row);
      for (int i = threadIdx.x; i < best.count; i += Threads) list(row, part)[i] = best[i];
      if (threadIdx.x == 0) lists_.counts[list_index(row, part)] = best.count;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      // With the barriers around it, this orders the whole block's accesses.
      workspace<Threads>().is_last_part = ptx::arrive_is_last(lists_.arrivals + set_index_, plan_.parts);
    }
    __syncthreads();
    return workspace<Threads>().is_last_part;
  }

  // Concatenates the lists of all parts, which keeps the order of position, into the row set's candidates.
  __device__ void merge(RowSet<Threads, Width>& row_set) const {
    for (int row = 0; row < row_set.rows(); ++row) {
      const int total = find_starts(row);
      row_set.set_count(row, 0);
      for (int taken = 0; taken < total;) {
        const Candidates held = row_set.trim_to_k(row);
        const int count = min(total - taken, plan_.capacity - held.count);
        copy(row, taken, count, held.data() + held.count);
        row_set.set_count(row, held.count + count);
        taken += count;
        __syncthreads();
      }
    }
  }

 private:
  __device__ int list_index(int row, int part) const {
    return (((set_index_ * Width) + row) * plan_.parts) + part;
  }
  __device__ Candidate* list(int row, int part) const {
    return lists_.candidates + (list_index(row, part) * plan_.max_selected);
  }

  // Scans the lengths of a row's lists into `part_starts`, and returns their total.
  __device__ int find_starts(int row) const {
    const int part = static_cast<int>(threadIdx.x);
    const int count = part < plan_.parts ? __ldcg(lists_.counts + list_index(row, part)) : 0;
    const PrefixSum sum = workspace<Threads>().select.block_scan(count);
    if (part <= plan_.parts) workspace<Threads>().part_starts[part] = sum.exclusive;
    __syncthreads();
    return static_cast<int>(sum.total);
  }

  // With cp.async, all of a thread's loads are in flight at once.
  __device__ void copy(int row, int first, int count, Candidate* destination) const {
    const uint32_t* starts = workspace<Threads>().part_starts;
    for (int part = warp_index(); part < plan_.parts; part += Threads / kWarpThreads) {
      const int start = static_cast<int>(starts[part]) - first;
      const int end = min(static_cast<int>(starts[part + 1]) - first, count);
      const Candidate* source = list(row, part) - start;
      for (int i = max(start, 0) + lane_index(); i < end; i += kWarpThreads) {
        ptx::cp_async_small<sizeof(Candidate)>(ptx::shared_address(destination + i), source + i);
      }
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

  const PartLists& lists_;
  const LongRowsPlan& plan_;
  int set_index_;
};

}  // namespace backreel::detail::gpu::topk

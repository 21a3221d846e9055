#pragma once

#include <mpi.h>

#include <deque>

#include "core/runtime/allocator.h"
#include "distributed/network.h"

namespace backreel::detail::mpi {

// Nonblocking all-reduces: a reduce-scatter that sums in rank order, then an all-gather. MPI_Allreduce moves
// as many bytes, but has no 16-bit floats, and promises neither an order nor the same bits on each rank.
class AllReduceQueue {
 public:
  AllReduceQueue(MPI_Comm original, const RankInfo& info);

  // The tensor is flat, and its bytes can be counted in an int.
  void add(const Tensor& values, ReduceOp op);
  void progress();
  void wait();

 private:
  struct Reduction {
    Tensor values;
    // `progress` may run in a recomputation, whose tracer must not see tensors being read or made.
    std::byte* data;
    ReduceOp op;
    std::unique_ptr<Buffer> received = {};
    // In bytes, by rank. MPI reads them until the request ends.
    std::vector<int> counts = {}, starts = {}, sent_counts = {}, received_counts = {}, received_starts = {};
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void scatter(Reduction& reduction);
  void reduce_and_gather(Reduction& reduction);

  // All ranks must start a communicator's collectives in one order. When a gather starts depends on timing,
  // so the two stages cannot share one.
  MPI_Comm scatters_, gathers_;
  RankInfo info_;
  // A reduction goes through these in turn, and none overtakes another.
  std::deque<Reduction> waiting_, scattering_, gathering_;
};

}  // namespace backreel::detail::mpi

#pragma once

#include <mpi.h>

#include <deque>

#include "core/runtime/allocator.h"
#include "distributed/network.h"

namespace backreel::detail::mpi {

// All-reduces that go on beside other work. Each rank is sent one slice of everybody's values, folds them in
// the order of the ranks, and sends its result to all. MPI's own all-reduce moves as many bytes, but has no
// 16-bit floats, and promises neither an order of the sum nor the same bits on each rank.
class Reductions {
 public:
  Reductions(MPI_Comm original, const Seat& seat);

  // The tensor is flat, and its bytes can be counted in an int.
  void add(const Tensor& values, ReduceOp op);
  void advance();
  void finish();

 private:
  struct Reduction {
    Tensor values;
    // The work may go on inside a checkpointed function, which must not see tensors being read or made.
    std::byte* data;
    ReduceOp op;
    std::unique_ptr<Buffer> received = {};
    // In bytes, by rank. MPI reads them until the request ends.
    std::vector<int> counts = {}, starts = {}, sent_counts = {}, received_counts = {}, received_starts = {};
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void scatter(Reduction& reduction);
  void fold_and_gather(Reduction& reduction);

  // All ranks must start a communicator's collectives in one order. When a gather starts depends on timing,
  // so the two stages cannot share one.
  MPI_Comm scatters_, gathers_;
  Seat seat_;
  // A reduction goes through these in turn, and none overtakes another.
  std::deque<Reduction> waiting_, scattering_, gathering_;
};

}  // namespace backreel::detail::mpi

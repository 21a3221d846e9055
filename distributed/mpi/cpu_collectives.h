#pragma once

#include "distributed/mpi/reductions.h"

namespace backreel::detail::mpi {

class CpuCollectives final : public Collectives {
 public:
  CpuCollectives(MPI_Comm original, const Seat& seat);

  void broadcast(const Tensor& tensor, int root) override;
  void all_reduce(const Tensor& tensor, ReduceOp op) override;
  void all_gather(const Tensor& all, const Tensor& own) override;
  void start_sums(const Tensors& tensors) override;
  void advance() override { sums_.advance(); }
  void finish() override;

 private:
  void add_together(const Tensors& tensors);

  MPI_Comm comm_;
  Seat seat_;
  // Apart, since a backward function may ask for one when the ranks have started different numbers of sums.
  Reductions all_reduces_, sums_;
  std::vector<std::pair<Tensor, Tensor>> to_unpack_;  // A tensor, and the place in a pack that has its sum.
};

}  // namespace backreel::detail::mpi

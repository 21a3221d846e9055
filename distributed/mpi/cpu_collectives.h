#pragma once

#include "distributed/mpi/all_reduce_queue.h"

namespace backreel::detail::mpi {

class CpuCollectives final : public Collectives {
 public:
  CpuCollectives(MPI_Comm original, const RankInfo& info);

  void broadcast(const Tensor& tensor, int root) override;
  void all_reduce(const Tensor& tensor, ReduceOp op) override;
  void all_gather(const Tensor& all, const Tensor& own) override;
  void start_all_reduce(const Tensors& tensors) override;
  void progress() override { buckets_.progress(); }
  void wait() override;

 private:
  void add_coalesced(const Tensors& tensors);

  MPI_Comm comm_;
  RankInfo info_;
  // Separate queues: a backward function may call all_reduce when the ranks have started different buckets.
  AllReduceQueue all_reduces_, buckets_;
  std::vector<std::pair<Tensor, Tensor>> to_unpack_;  // A tensor, and its slice of a coalesced buffer.
};

}  // namespace backreel::detail::mpi

#pragma once

#include <optional>

#include "distributed/mpi/cpu_collectives.h"

namespace backreel::detail::mpi {

class MpiNetwork final : public Network {
 public:
  // Collective. It also lowers the default number of threads to this rank's share of the machine.
  explicit MpiNetwork(MPI_Comm original);

  const RankInfo& info() const override { return info_; }
  void all_reduce_max(std::span<int64_t> values) override;
  std::vector<std::string> all_gather(const std::string& own) override;
  bool needs_connecting() const override { return !gpu_; }
  Collectives& collectives(const Checks& check, Device device) override;

  // Whether it has the same ranks, in the same order.
  bool matches(MPI_Comm other) const;
  MPI_Request start_all_reduce_max(std::span<int64_t> values);
  // Other ranks' GPUs may need what this one has queued.
  void wait_for_gpu() const;

 private:
  MPI_Comm comm_;
  RankInfo info_;
  CpuCollectives cpu_;
  std::optional<Device> gpu_;
  std::unique_ptr<Collectives> gpu_collectives_;
};

}  // namespace backreel::detail::mpi

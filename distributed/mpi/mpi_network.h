#pragma once

#include <optional>

#include "distributed/mpi/cpu_collectives.h"

namespace backreel::detail::mpi {

class MpiNetwork final : public Network {
 public:
  // Collective. It also lowers the default number of threads to this rank's share of the machine.
  explicit MpiNetwork(MPI_Comm original);

  const Seat& seat() const override { return seat_; }
  void keep_largest(std::span<int64_t> values) override;
  std::vector<std::string> gather(const std::string& own) override;
  bool needs_connecting() const override { return !gpu_; }
  Collectives& collectives(const Checks& check, Device device) override;

  // Whether it has the same ranks, in the same order.
  bool matches(MPI_Comm other) const;
  MPI_Request start_to_keep_largest(std::span<int64_t> values);
  // Other ranks' GPUs may need what this one has queued.
  void wait_for_gpu() const;

 private:
  MPI_Comm comm_;
  Seat seat_;
  CpuCollectives cpu_;
  std::optional<Device> gpu_;
  std::unique_ptr<Collectives> gpu_collectives_;
};

}  // namespace backreel::detail::mpi

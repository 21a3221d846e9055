#include "distributed/mpi/mpi_network.h"

#include <sched.h>

#include "core/cpu/threads.h"
#include "core/runtime/backends.h"
#include "distributed/gpus.h"
#include "distributed/launcher.h"
#include "distributed/mpi/status.h"

namespace backreel::detail::mpi {
namespace {

// Counts the ranks on this machine whose CPU affinity overlaps this rank's.
int count_sharers(MPI_Comm machine, int local_size) {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof(own), &own);
  std::vector<cpu_set_t> masks(local_size);
  check_mpi(MPI_Allgather(&own, sizeof(own), MPI_BYTE, masks.data(), sizeof(own), MPI_BYTE, machine),
            "query the ranks on this machine");
  int sharers = 0;
  for (cpu_set_t& mask : masks) {
    CPU_AND(&mask, &mask, &own);
    if (CPU_COUNT(&mask) > 0) ++sharers;
  }
  return std::max(sharers, 1);
}

RankInfo query_rank_info(MPI_Comm comm) {
  RankInfo info;
  MPI_Comm_rank(comm, &info.rank);
  MPI_Comm_size(comm, &info.size);
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
            "query the ranks on this machine");
  MPI_Comm_rank(machine, &info.local_rank);
  MPI_Comm_size(machine, &info.local_size);
  cpu::share_threads_with(
      {.on_processors = count_sharers(machine, info.local_size), .in_quota = info.local_size});
  MPI_Comm_free(&machine);
  // The launcher counts the whole job, so two sub-communicators do not take the same GPUs.
  if (has_launcher()) info.local_rank = launched_local_rank().value_or(info.local_rank);
  return info;
}

}  // namespace

MpiNetwork::MpiNetwork(MPI_Comm original)
    : comm_(duplicate(original)), info_(query_rank_info(comm_)), cpu_(original, info_) {}

bool MpiNetwork::matches(MPI_Comm other) const {
  int relation = MPI_UNEQUAL;
  check_mpi(MPI_Comm_compare(comm_, other, &relation), "compare communicators");
  return relation == MPI_CONGRUENT;
}

MPI_Request MpiNetwork::start_all_reduce_max(std::span<int64_t> values) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, MPI_MAX,
                           comm_, &request),
            "reach the other ranks");
  return request;
}

// Nonblocking, since MPI does not match a blocking all-reduce with the nonblocking one of an exiting rank.
void MpiNetwork::all_reduce_max(std::span<int64_t> values) {
  MPI_Request request = start_all_reduce_max(values);
  // While it waits for the slowest rank, this one makes progress on its buckets.
  while (!is_complete(request)) cpu_.progress();
}

std::vector<std::string> MpiNetwork::all_gather(const std::string& own) {
  std::array longest{static_cast<int64_t>(own.size())};
  all_reduce_max(longest);
  const int width = static_cast<int>(longest[0]) + 1;
  std::string rows(static_cast<size_t>(width) * info_.size, '\0');
  own.copy(&rows[static_cast<size_t>(width) * info_.rank], own.size());
  check_mpi(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, rows.data(), width, MPI_BYTE, comm_),
            "reach the other ranks");
  std::vector<std::string> texts;
  for (size_t start = 0; start < rows.size(); start += width) texts.emplace_back(&rows[start]);
  return texts;
}

Collectives& MpiNetwork::collectives(const Checks& check, Device device) {
  if (device.is_cpu()) return cpu_;
  if (!gpu_collectives_) {
    if (const auto sharers = find_shared_gpu(*this, device)) {
      check.fail("each rank needs a GPU of its own, but the tensors of ranks ", sharers->first, " and ",
                 sharers->second, " are on the same one. Put them on the communicator's device()");
    }
    gpu_collectives_ = connect_gpus(check, *this, device);
    gpu_ = device;
  }
  return *gpu_collectives_;
}

void MpiNetwork::wait_for_gpu() const {
  if (gpu_ && info_.size > 1) runtime(*gpu_).now()->wait();
}

}  // namespace backreel::detail::mpi

// Run it under mpirun. Tests tagged [several] need more than one rank.
#define DOCTEST_CONFIG_IMPLEMENT
#include <mpi.h>

#include <cstdlib>
#include <iostream>

#include "tests/distributed/ranks_testing.h"

#ifdef BACKREEL_TESTS_HAVE_NCCL
#include <nccl.h>
#endif

namespace {

namespace br = backreel;

br::testing::Calls mpi_calls, nccl_calls;

#ifdef BACKREEL_TESTS_HAVE_NCCL
constexpr bool kHasNccl = true;
#else
constexpr bool kHasNccl = false;
#endif

// With too few GPUs, each rank poses as a machine of its own. NCCL then runs its real kernels, over loopback.
void share_gpus_if_need_be() {
  const char* ranks = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (ranks != nullptr && rank != nullptr && std::stoi(ranks) > br::cuda_device_count()) {
    setenv("NCCL_HOSTID", rank, 1);
  }
}

}  // namespace

br::testing::Calls br::testing::calls_for(Device device) { return device.is_cpu() ? mpi_calls : nccl_calls; }

// The profiling interfaces of both libraries let a program intercept their calls.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
int MPI_Ialltoallv(const void* sent, const int* sent_counts, const int* sent_starts, MPI_Datatype sent_type,
                   void* received, const int* counts, const int* starts, MPI_Datatype type, MPI_Comm comm,
                   MPI_Request* request) {
  ++mpi_calls.started;
  return PMPI_Ialltoallv(sent, sent_counts, sent_starts, sent_type, received, counts, starts, type, comm,
                         request);
}

int MPI_Iallgatherv(const void* sent, int sent_count, MPI_Datatype sent_type, void* received,
                    const int* counts, const int* starts, MPI_Datatype type, MPI_Comm comm,
                    MPI_Request* request) {
  ++mpi_calls.gathering;
  return PMPI_Iallgatherv(sent, sent_count, sent_type, received, counts, starts, type, comm, request);
}

#ifdef BACKREEL_TESTS_HAVE_NCCL
ncclResult_t ncclAllReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  ++nccl_calls.started;
  return pncclAllReduce(sent, received, count, type, op, comm, stream);
}
#endif
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {
  share_gpus_if_need_be();
  const br::Communicator ranks = br::Communicator::world();
  doctest::Context context(argc, argv);
  if (br::cuda_device_count() == 0 || !kHasNccl) {
    std::cout << "There is no GPU, or no NCCL, so the [cuda] tests are skipped.\n";
    context.addFilter("test-case-exclude", "*[cuda]*");
  }
  if (ranks.size() == 1) context.addFilter("test-case-exclude", "*[several]*");
  context.setOption("minimal", ranks.rank() > 0);
  return context.run();
}

// How this process enters an MPI job and leaves it.
#include <backreel/mpi.h>

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "distributed/group.h"
#include "distributed/launcher.h"
#include "distributed/mpi/mpi_network.h"
#include "distributed/mpi/status.h"

namespace backreel {
namespace {

using namespace detail;
using namespace detail::mpi;

struct Membership {
  std::shared_ptr<Group> group;
  MpiNetwork* network;
  std::optional<Group::Handshake> last_handshake = {};
};

// Leaked on purpose. Destroying an NCCL communicator waits for the other ranks and for every graph that uses
// it, which could hang a failing rank.
std::vector<Membership>& memberships() {
  static auto* all = new std::vector<Membership>;
  return *all;
}

bool mpi_has(int (*query)(int*)) {
  int answer = 0;
  query(&answer);
  return answer != 0;
}

// MPI_Finalize waits for all ranks. Those that are waiting in a collective must learn that this one has gone.
void leave_all() {
  std::vector<MPI_Request> requests;
  for (auto& [group, network, last_handshake] : memberships()) {
    Checks("MPI_Finalize")
        .that(!group->is_broken(), "a collective call failed half-way, so the job must end");
    network->wait_for_gpu();
    last_handshake = group->leave();
    if (last_handshake) requests.push_back(network->start_all_reduce_max(*last_handshake));
  }
  check_mpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE), "leave");
}

// The first thing that MPI_Finalize does is to delete the attributes of MPI_COMM_SELF.
void leave_before_finalizing() {
  const auto on_delete = [](MPI_Comm, int, void*, void*) {
    try {
      leave_all();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "backreel: %s\n", error.what());
      std::fflush(nullptr);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
            "watch for the job's end");
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "watch for the job's end");
}

// A rank that fails does not finalize, since that would wait for the others. The launcher then ends them.
void finalize_on_success() {
  static const pid_t rank_itself = getpid();
  on_exit(
      [](int status, void*) {
        if (status == 0 && getpid() == rank_itself && !mpi_has(MPI_Finalized)) MPI_Finalize();
      },
      nullptr);
}

std::shared_ptr<Group> group_of(const Checks& check, MPI_Comm comm) {
  check.that(!mpi_has(MPI_Finalized), "MPI has been finalized");
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "look at a communicator");
  check.that(is_inter == 0, "it must be an ordinary communicator, but is one between two groups");
  for (const Membership& known : memberships()) {
    if (known.network->matches(comm)) return known.group;
  }
  auto network = std::make_unique<MpiNetwork>(comm);
  MpiNetwork* view = network.get();
  auto group = std::make_shared<Group>(std::move(network));
  if (memberships().empty()) leave_before_finalizing();
  memberships().push_back({group, view});
  return group;
}

}  // namespace

std::shared_ptr<Group> detail::join_job(const Checks& check) {
  if (mpi_has(MPI_Initialized)) return group_of(check, MPI_COMM_WORLD);
  if (!has_launcher()) return nullptr;
  int level = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level), "start");
  std::shared_ptr<Group> job = group_of(check, MPI_COMM_WORLD);
  // Only now that the group has started CUDA, so that MPI ends before CUDA does.
  finalize_on_success();
  return job;
}

Communicator from_mpi(MPI_Comm communicator) {
  constexpr Checks check("from_mpi");
  check.that(mpi_has(MPI_Initialized), "MPI has not been started. Call MPI_Init first");
  check.that(communicator != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  return group_of(check, communicator)->communicator();
}

}  // namespace backreel

#pragma once

#include <memory>
#include <optional>

#include "core/tensor/checks.h"

// What mpirun, srun and other launchers tell a process through its environment.
namespace backreel::detail {

class Group;

// Whether one of them can connect this process to MPI.
bool has_launcher();
// How many ranks were started, if the launcher says.
std::optional<int> launched_ranks();
std::optional<int> launched_local_rank();

// All ranks of the job, or null where MPI has neither a launcher nor been started, or is not in the build.
// CMake picks the file that defines it.
std::shared_ptr<Group> join_job(const Checks& check);

}  // namespace backreel::detail

#pragma once

#include <backreel/distributed.h>

#include <mpi.h>

namespace backreel {

/// The ranks of a communicator of your own. The call is collective. Its messages cannot meet yours, and you
/// may free yours at once. Starting and finalizing MPI stay with you.
/// Communicators with the same ranks in the same order give one Communicator, with one order of calls.
Communicator from_mpi(MPI_Comm communicator);

}  // namespace backreel

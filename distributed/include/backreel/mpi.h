#pragma once

#include <backreel/distributed.h>

#include <mpi.h>

namespace backreel {

/// The ranks of your own MPI communicator. The call is collective. The library's messages cannot match yours,
/// and you may free your communicator at once. You initialize and finalize MPI. MPI communicators with the
/// same ranks in the same order give the same Communicator, and so share one sequence of collective calls.
Communicator from_mpi(MPI_Comm communicator);

}  // namespace backreel

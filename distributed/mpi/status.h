#pragma once

#include <mpi.h>

#include <array>

#include "core/tensor/checks.h"

namespace backreel::detail::mpi {

// `action` completes "could not ...".
inline void check_mpi(int status, const char* action) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  Checks("MPI").fail("could not ", action, ": ", std::string_view(text.data(), length));
}

inline bool is_complete(MPI_Request& request) {
  int ended = 0;
  check_mpi(MPI_Test(&request, &ended, MPI_STATUS_IGNORE), "reach the other ranks");
  return ended != 0;
}

// Its messages cannot match those of the original, and its errors are returned. It lasts as long as MPI.
inline MPI_Comm duplicate(MPI_Comm original) {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(original, &copy), "copy a communicator");
  check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "copy a communicator");
  return copy;
}

}  // namespace backreel::detail::mpi

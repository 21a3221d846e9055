#include "distributed/launcher.h"

#include <charconv>
#include <cstdlib>
#include <cstring>

namespace backreel::detail {
namespace {

// The order matters: what mpirun starts inside a Slurm job inherits Slurm's numbers too.
std::optional<int> first_number_among(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    const char* text = std::getenv(variable);
    int number = 0;
    if (text != nullptr && std::from_chars(text, text + std::strlen(text), number).ec == std::errc{} &&
        number >= 0) {
      return number;
    }
  }
  return std::nullopt;
}

}  // namespace

bool has_launcher() {
  return first_number_among({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}).has_value();
}

std::optional<int> launched_ranks() {
  return first_number_among({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

std::optional<int> launched_local_rank() {
  return first_number_among({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"});
}

}  // namespace backreel::detail

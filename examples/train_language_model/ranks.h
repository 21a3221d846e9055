#pragma once

#include <backreel/backreel.h>
#include <backreel/distributed.h>

#include <optional>
#include <stdexcept>
#include <string>

// What the trainer needs in order to run under mpirun. Without it there is one rank, and the same code.
namespace lm {

namespace br = backreel;

// One rank's sequences of a batch.
struct Share {
  std::int64_t begin, end;

  std::int64_t count() const { return end - begin; }
};

// Shares differ by one sequence at most.
Share share_of(std::int64_t sequences, const br::Communicator& ranks);

// The first rank whose value differs from rank 0's, or none.
std::optional<int> first_to_differ(const br::Communicator& ranks, std::uint64_t value);

// An error that every rank throws at the same point, so that one of them can report it for all.
class SharedError : public std::runtime_error {
 public:
  explicit SharedError(const std::string& message, int reporter = 0)
      : std::runtime_error(message), reporter_(reporter) {}

  int reporter() const { return reporter_; }

 private:
  int reporter_;
};

// Throws a SharedError on every rank if one has a problem.
void throw_on_all_ranks(const br::Communicator& ranks, const std::optional<std::string>& problem);

// Runs a task that makes no collective call, and fails on all ranks if it fails on one.
template <class Task>
auto on_all_or_none(const br::Communicator& ranks, const Task& task) {
  std::optional<decltype(task())> result;
  std::optional<std::string> problem;
  try {
    result.emplace(task());
  } catch (const std::exception& error) {
    problem = error.what();
  }
  throw_on_all_ranks(ranks, problem);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): with no result, the call above throws.
  return *std::move(result);
}

}  // namespace lm

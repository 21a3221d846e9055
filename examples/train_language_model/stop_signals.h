#pragma once

#include <backreel/distributed.h>

namespace lm {

// While one lives, Ctrl-C and SIGTERM only ask the program to stop. A repeat changes nothing, since job
// managers often send two, and the second must not cut a save short.
class StopSignals {
 public:
  [[nodiscard]] StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  // To any of the ranks, which ask together, and so stop after the same step.
  static bool have_come(const backreel::Communicator& ranks);
  // Ends the program by the signal that came, so that a shell or a job manager sees why.
  [[noreturn]] static void end_program();
};

}  // namespace lm

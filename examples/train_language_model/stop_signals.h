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

  // Collective. Whether any rank has had a signal, so that all stop after the same step.
  static bool requested(const backreel::Communicator& ranks);
  // Ends the program by the signal that came, so that a shell or a job manager sees why.
  [[noreturn]] static void end_program();
};

}  // namespace lm

#include "stop_signals.h"

#include <backreel/creation.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace lm {
namespace {

// Any thread may take the signal.
std::atomic<int> received = 0;

void handle_both(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

}  // namespace

StopSignals::StopSignals() {
  // Ctrl-C also ends a `tee` that reads our output, and the next line to it must not end us before the save.
  std::signal(SIGPIPE, SIG_IGN);
  handle_both([](int signal) { received = signal; });
}

StopSignals::~StopSignals() {
  if (received != 0) return;
  handle_both(SIG_DFL);
  std::signal(SIGPIPE, SIG_DFL);
}

bool StopSignals::requested(const backreel::Communicator& ranks) {
  const backreel::Tensor highest = backreel::tensor(std::vector{received.load()});
  ranks.all_reduce(highest, backreel::ReduceOp::max);
  const int signal = highest.item<int>();
  if (signal != 0) received = signal;
  return signal != 0;
}

void StopSignals::end_program() {
  handle_both(SIG_DFL);
  std::raise(received);
  // A container's first process is not ended by its own signal.
  constexpr int kSignalExitBase = 128;
  std::_Exit(kSignalExitBase + received);
}

}  // namespace lm

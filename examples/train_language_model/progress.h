#pragma once

#include <chrono>
#include <cstdint>
#include <iosfwd>

namespace lm {

// Shows step, loss, speed and time left: as one line that rewrites itself on a terminal, else as plain lines.
class Progress {
 public:
  Progress(std::ostream& out, bool on_terminal, std::int64_t steps, std::int64_t tokens_per_step,
           std::int64_t earlier_steps = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Call after each step. The loss shown is the mean since the last line.
  void add_step(double loss);

 private:
  using Clock = std::chrono::steady_clock;

  std::ostream& out_;
  bool on_terminal_;
  std::int64_t steps_, tokens_per_step_, earlier_steps_;
  std::int64_t steps_done_ = earlier_steps_, steps_shown_ = earlier_steps_;
  double unshown_loss_ = 0;
  Clock::time_point last_shown_ = Clock::now();
};

}  // namespace lm

#include "progress.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ostream>
#include <sstream>

namespace lm {

Progress::Progress(std::ostream& out, bool on_terminal, std::int64_t steps, std::int64_t tokens_per_step,
                   std::int64_t earlier_steps)
    : out_(out),
      on_terminal_(on_terminal),
      steps_(steps),
      tokens_per_step_(tokens_per_step),
      earlier_steps_(earlier_steps) {}

Progress::~Progress() {
  if (on_terminal_ && steps_shown_ > earlier_steps_) out_ << '\n' << std::flush;
}

void Progress::add_step(double loss) {
  ++steps_done_;
  unshown_loss_ += loss;
  const double seconds = std::chrono::duration<double>(Clock::now() - last_shown_).count();
  // A log's lines fall on fixed steps, so that two runs can be compared.
  const bool due =
      on_terminal_ ? seconds >= 0.2 : steps_done_ % std::clamp<std::int64_t>(steps_ / 20, 1, 100) == 0;
  if (!due && steps_done_ != earlier_steps_ + 1 && steps_done_ != steps_) return;

  const auto steps = static_cast<double>(steps_done_ - steps_shown_);
  const std::int64_t seconds_left = std::llround(static_cast<double>(steps_ - steps_done_) * seconds / steps);
  std::ostringstream line;
  line << "step " << steps_done_ << '/' << steps_ << "  loss " << std::fixed << std::setprecision(3)
       << unshown_loss_ / steps << "  "
       << std::llround(steps * static_cast<double>(tokens_per_step_) / seconds) << " tokens/s  "
       << seconds_left / 60 << ':' << std::setw(2) << std::setfill('0') << seconds_left % 60 << " left";
  constexpr const char* kClearLine = "\r\x1b[K";
  out_ << (on_terminal_ ? kClearLine + line.str() : line.str() + '\n') << std::flush;

  steps_shown_ = steps_done_;
  unshown_loss_ = 0;
  last_shown_ = Clock::now();
}

}  // namespace lm

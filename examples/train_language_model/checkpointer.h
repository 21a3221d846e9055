#pragma once

#include <chrono>
#include <iosfwd>

#include "recipe.h"

namespace lm {

// Saves and loads a run's checkpoint, which also holds its recipe and its losses.
class Checkpointer {
 public:
  // The state must outlive it.
  Checkpointer(std::string path, Recipe recipe, br::TrainingState& state, std::chrono::seconds interval);

  // Returns the losses so far.
  std::vector<double> load();
  // Does nothing where the file already has this step.
  void save(const std::vector<double>& losses);
  // A failure is only reported, since the run is worth more than the save, and a later one may work.
  void save_if_due(const std::vector<double>& losses, std::ostream& warnings);

 private:
  using Clock = std::chrono::steady_clock;

  std::string path_;
  Recipe recipe_;
  br::TrainingState& state_;
  std::chrono::seconds interval_;
  Clock::time_point last_try_ = Clock::now();
  std::int64_t saved_step_ = 0;
};

}  // namespace lm

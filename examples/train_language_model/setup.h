#pragma once

#include "recipe.h"

namespace lm {

// All that a rank has found out before it builds its model.
struct Setup {
  br::Device device;
  std::string text;
  bool resumes;
  Recipe recipe;
  // The first rank's, on the checkpoint.
  std::optional<br::FileLock> lock;
};

// Collective. Throws a SharedError, with the reason, unless every rank can go on, and with the same run.
Setup set_up(const Flags& flags, const br::Communicator& ranks);

// Collective. Throws a SharedError unless every rank has read the same losses from its checkpoint.
void require_same_losses(const std::vector<double>& losses, const br::Communicator& ranks);

}  // namespace lm

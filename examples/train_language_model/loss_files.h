#pragma once

#include <functional>
#include <vector>

#include "flags.h"

namespace lm {

// Lets `train` append its losses, and writes them to the files that the flags name. It does so even if
// `train` throws, since the curve shows how a run came to diverge. Then it throws with all that went wrong.
void train_and_write_losses(const Flags& flags,
                            const std::function<void(std::vector<double>& losses)>& train);

}  // namespace lm

#pragma once

#include <memory>

#include "tape.h"

namespace backreel::detail {

enum class GradUse { read, drop };

// Call it before touching a leaf's gradient, without its lock. A capture must learn of that, since whether a
// leaf has a gradient is the host's state, and decides between storing one and adding to it.
void note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use);

}  // namespace backreel::detail

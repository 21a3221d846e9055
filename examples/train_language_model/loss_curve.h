#pragma once

#include <span>
#include <string>

// The losses are those of steps 1, 2 and so on. They must be finite, and there must be at least one.
namespace lm {

// A heading, then `step,loss` for each step, with the digits that give back the loss as an f32.
std::string loss_csv(std::span<const double> losses);

// A chart that needs no other file. It stays small however many steps there are.
std::string loss_svg(std::span<const double> losses);

}  // namespace lm

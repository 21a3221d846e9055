#pragma once

#include <backreel/creation.h>

#include <cstdint>

namespace backreel {

/// Seeds the one generator that all devices and threads share. The default seed is 0.
/// A seed gives the same numbers on CPU and GPU and in every float type, up to rounding.
void manual_seed(std::uint64_t seed);

/// Uniform in [0, 1).
Tensor rand(const Shape& shape, const Options& options = {});
/// Normal, with mean 0 and standard deviation 1.
Tensor randn(const Shape& shape, const Options& options = {});
/// Uniform integers in [low, high). The default dtype is i64.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Options& options = {});

}  // namespace backreel

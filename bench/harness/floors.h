#pragma once

#include <backreel/random.h>

#include <cmath>

#include "bench/harness/benchmark.h"

// The `dense` floors that several benchmarks share.
namespace bench {

// A GEMM of this much work, with M, N and K about equal.
inline Call cube_floor(double multiply_adds, br::DType dtype, Machine& machine) {
  constexpr std::int64_t kAlignment = 16;
  const auto aligned = [](double size) {
    return std::max<std::int64_t>(std::llround(size / kAlignment), 1) * kAlignment;
  };
  const std::int64_t side = aligned(std::cbrt(multiply_adds));
  const std::int64_t k = aligned(multiply_adds / static_cast<double>(side * side));
  const br::Options data{.dtype = dtype, .device = machine.device()};
  const Gemm problem{br::randn({side, k}, data), br::randn({k, side}, data), dtype};
  return {"dense", [problem, &machine] { machine.gemm(problem); }};
}

// The same where one such GEMM would not fit in memory: GEMMs of 8192 cubed, and a smaller one for the rest.
inline Call large_gemms_floor(double multiply_adds, br::DType dtype, Machine& machine) {
  constexpr std::int64_t kSide = 8192;
  constexpr double kCube = kSide * kSide * kSide;
  Call rest = cube_floor(std::fmod(multiply_adds, kCube), dtype, machine);
  if (multiply_adds < kCube) return rest;
  const br::Options data{.dtype = dtype, .device = machine.device()};
  const Gemm cube{br::randn({kSide, kSide}, data), br::randn({kSide, kSide}, data).transpose(0, 1), dtype};
  return {"dense", [cube, cubes = static_cast<std::int64_t>(multiply_adds / kCube), rest, &machine] {
            for (std::int64_t i = 0; i < cubes; ++i) machine.gemm(cube);
            rest.run();
          }};
}

// x [rows, in] times `weight` [in, out], which may be a transpose. With `backward`, dgrad and wgrad too.
inline Call product_floor(const br::Tensor& x, const br::Tensor& weight, bool backward, Machine& machine) {
  std::vector<Gemm> gemms{{x, weight, x.dtype()}};
  if (backward) {
    const br::Tensor dy = br::randn({x.size(0), weight.size(1)}, x.options());
    const bool is_transposed = !weight.is_contiguous();
    gemms.push_back({dy, weight.transpose(0, 1), x.dtype()});
    gemms.push_back({(is_transposed ? dy : x).transpose(0, 1), is_transposed ? x : dy, x.dtype()});
  }
  return {"dense", [gemms, &machine] {
            for (const Gemm& problem : gemms) machine.gemm(problem);
          }};
}

inline std::int64_t rounded_up(std::int64_t size, std::int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

}  // namespace bench

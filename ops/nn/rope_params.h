#pragma once

#include <cmath>
#include <numbers>

#include "core/kernels/convert.h"
#include "ops/common/heads.h"
#include "ops/common/index_view.h"

namespace backreel::detail {

template <class Real>
struct Rotation {
  Real cosine, sine;
};

// In f32, to 2e-7. Only dropping the whole turns takes f64, and nothing branches, so a loop of it vectorises.
BACKREEL_HOST_DEVICE Rotation<float> rotation_by_turns(double turns) {
  const float quarters = 4 * static_cast<float>(turns - std::rint(turns));
  const float quadrant = std::rint(quarters);  // From -2 to 2.
  const float x = (quarters - quadrant) * (std::numbers::pi_v<float> / 2);

  // Taylor's series, for |x| <= pi / 4.
  const float s = x * x;
  const float sine =
      x - (x * s * ((1.0F / 6) - (s * ((1.0F / 120) - (s * ((1.0F / 5040) - (s * (1.0F / 362880))))))));
  const float cosine = 1 - (s * (0.5F - (s * ((1.0F / 24) - (s * ((1.0F / 720) - (s * (1.0F / 40320))))))));

  const float sign = quadrant == 0 ? 1.0F : -1.0F;
  const bool is_odd = std::abs(quadrant) == 1;
  return {.cosine = is_odd ? -quadrant * sine : sign * cosine,
          .sine = is_odd ? quadrant * cosine : sign * sine};
}

// Neither `x` nor `out` is empty. A token is an index into [batch, length].
struct RopeParams {
  DType dtype;
  Heads x, out;
  int64_t batch, length, heads, width;
  int64_t pairs;
  bool interleaved;
  bool inverse;  // Rotates the other way, which gives the gradient.

  IndexView positions;
  int64_t positions_stride;  // Between batch rows: 0 if they share their positions.
  const void* frequencies;   // f32 or f64. Null stands for theta's.
  bool has_f64_frequencies;
  double theta;
  double ratio;  // Between two neighbours among theta's frequencies.

  BACKREEL_HOST_DEVICE int64_t tokens() const { return batch * length; }

  // A pair's frequency, in the unit that `rotation` takes: radians for f64, and turns for f32.
  template <class Real>
  BACKREEL_HOST_DEVICE double frequency(int64_t pair) const {
    constexpr bool kIsF64 = std::is_same_v<Real, double>;
    double radians = 1;
    if (frequencies != nullptr) {
      radians = has_f64_frequencies ? static_cast<const double*>(frequencies)[pair]
                                    : static_cast<const float*>(frequencies)[pair];
    } else if constexpr (kIsF64) {
      radians = std::pow(theta, -static_cast<double>(pair) / static_cast<double>(pairs));
    } else {
      // By squaring, since pow would outweigh the rotations on a GPU with slow f64.
      double power = ratio;
      for (int64_t bits = pair; bits > 0; bits /= 2, power *= power) radians *= bits % 2 == 1 ? power : 1;
    }
    return (inverse ? -radians : radians) * (kIsF64 ? 1 : std::numbers::inv_pi / 2);
  }

  BACKREEL_HOST_DEVICE double position(int64_t row, int64_t step) const {
    return static_cast<double>(positions[(row * positions_stride) + step]);
  }

  template <class Real>
  static BACKREEL_HOST_DEVICE Rotation<Real> rotation(double angle) {
    if constexpr (std::is_same_v<Real, double>) {
      return {std::cos(angle), std::sin(angle)};
    } else {
      return rotation_by_turns(angle);
    }
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

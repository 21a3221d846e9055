#pragma once

#include "core/cpu/scratch.h"
#include "ops/nearest/cpu/bound.h"
#include "ops/nearest/cpu/cloud.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

constexpr int64_t padded_features(int64_t features) { return round_up(features, kLanes<float>); }

// Room for a row in f64, with the zeros after it that estimate_distance() needs.
inline double* take_padded_row(Scratch& scratch, int64_t features) {
  auto* row = scratch.take<double>(padded_features(features));
  std::fill_n(row, padded_features(features), 0.0);
  return row;
}

// Quantizes rows: centres and scales them, and rounds them to 16-bit integers.
class Packer {
 public:
  struct Packed {
    double length;   // After scaling. NaN for an excluded row, which is packed as zeros.
    int32_t square;  // The packed row's squared length.
  };

  Packer(int64_t features, Scratch& scratch)
      : features_(features),
        padded_(padded_features(features)),
        centre_(take_padded_row(scratch, features)),
        row_(take_padded_row(scratch, features)),
        sample_(scratch.take<double>(kCentreSample * features)),
        integers_(scratch.take<int16_t>(padded_)) {}

  const IntegerBound& bound() const { return bound_; }

  // Chooses the centre and the scale, which affect the speed and never the result. False if no scale suits.
  bool preprocess(const PointCloud& x, Range queries, const PointCloud& y, Range points) {
    find_centre(y, points);
    // For the distribution's tails, so that few rows are projected.
    constexpr double kHeadroom = 3;
    const double radius = kHeadroom * std::max(typical_length(x, queries), typical_length(y, points));
    bound_ = {IntegerBound::kRadius / radius, features_};
    return bound_.scale >= IntegerBound::kMinScale && bound_.scale <= IntegerBound::kMaxScale;
  }

  // Writes the row, times `sign`, as pairs of features `stride` apart.
  Packed pack(const PointCloud& cloud, int64_t row, double sign, int32_t* pairs, int64_t stride) {
    cloud.read(row, row_);
    double length = bound_.scale * std::sqrt(estimate_distance(row_, centre_, padded_));
    if (!(length <= IntegerBound::kMaxLength)) {
      std::copy_n(centre_, features_, row_);
      length = std::numeric_limits<double>::quiet_NaN();
    }
    const double projection = length > IntegerBound::kRadius ? IntegerBound::kRadius / length : 1;
    const int32_t square = round_row(sign * bound_.scale * projection);
    const int16_t* integers = integers_;
    for (int64_t f = 0, end = features_; f < end; f += 2, pairs += stride) {
      std::memcpy(pairs, integers + f, sizeof *pairs);
    }
    return {length, square};
  }

 private:
  static constexpr int64_t kCentreSample = 9;

  static int64_t sampled(Range rows, int64_t i, int64_t count) {
    return rows.begin + (rows.size() * ((2 * i) + 1) / (2 * count));
  }

  static double median(double a, double b, double c) {
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  // A median of medians, which a few outliers cannot move.
  void find_centre(const PointCloud& y, Range points) {
    for (int64_t i = 0; i < kCentreSample; ++i) {
      y.read(sampled(points, i, kCentreSample), sample_ + (i * features_));
    }
    for (int64_t f = 0; f < features_; ++f) {
      std::array<double, kCentreSample> values{};
      for (int64_t i = 0; i < kCentreSample; ++i) {
        const double value = sample_[(i * features_) + f];
        values[i] = std::isfinite(value) ? value : 0;
      }
      centre_[f] = median(median(values[0], values[3], values[6]), median(values[1], values[4], values[7]),
                          median(values[2], values[5], values[8]));
    }
  }

  // A distance from the centre that about nine rows in ten stay within.
  double typical_length(const PointCloud& cloud, Range rows) {
    std::array<double, 32> squares{};
    const int64_t count = std::min(std::ssize(squares), rows.size());
    for (int64_t i = 0; i < count; ++i) {
      cloud.read(sampled(rows, i, count), row_);
      const double square = estimate_distance(row_, centre_, padded_);
      squares[i] = std::isfinite(square) ? square : 0;
    }
    for (int64_t i = 0; i < count / 10; ++i) *std::ranges::max_element(squares) = 0;
    return std::sqrt(std::ranges::max(squares));
  }

  int32_t round_row(double factor) {
    constexpr int32_t kShift = 32768;  // Makes every value positive, so that truncation rounds down.
    const double* row = row_;
    const double* centre = centre_;
    int16_t* integers = integers_;
    const auto round = [&](int64_t f) {
      const Doubles shifted = ((load(row + f) - load(centre + f)) * factor) + (kShift + 0.5);
      return __builtin_convertvector(shifted, Vector<int32_t, kLanes<double>>);
    };
    Ints squares{};
    for (int64_t f = 0, end = padded_; f < end; f += kLanes<float>) {
      const Ints rounded = Ints(joined(round(f), round(f + kLanes<double>))) - kShift;
      store(integers + f, shorten(Words(rounded) & 0xffffU));
      squares += rounded * rounded;
    }
    return sum_of_lanes(squares);
  }

  int64_t features_, padded_;
  double *centre_, *row_, *sample_;
  int16_t* integers_;
  IntegerBound bound_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

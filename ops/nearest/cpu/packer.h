#pragma once

#include <bit>

#include "core/cpu/scratch.h"
#include "ops/nearest/cpu/cloud.h"
#include "ops/nearest/cpu/packed.h"
#include "ops/nearest/cpu/scores.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// Quantizes rows: centres and scales them, and rounds them to 16-bit integers.
class Packer {
 public:
  // `zero` is a row of zeros by inner product or cosine. The filter takes only `bounded` queries.
  enum class QueryKind { bounded, unbounded, zero };

  Packer(MetricId metric, int64_t features, Scratch& scratch)
      : metric_(metric),
        features_(features),
        padded_(round_up(features, kLanes<float>)),
        origin_(scratch.take<double>(3 * padded_)),
        centre_(origin_ + padded_),
        row_(centre_ + padded_),
        integers_(scratch.take<int16_t>(padded_)),
        seen_(scratch.take<Seen>(kMaxSeen)) {
    std::fill_n(origin_, 3 * padded_, 0.0);
  }

  const IntegerBound& bound() const { return bound_; }
  const double* centre() const { return centre_; }

  // Chooses the centre and the scale, which affect the speed and never the result. There may be no queries.
  [[gnu::noinline]] void preprocess(const PointCloud& x, Range queries, const PointCloud& y, Range points) {
    find_centre(y, points);
    double centre_length = std::sqrt(sum<Term::square>(centre_, centre_));
    if (metric_ == MetricId::inner_product && centre_length > IntegerBound::kMax) {
      std::fill_n(centre_, features_, 0.0);
      centre_length = 0;
    }
    double length = typical_length(y, points);
    if (metric_ != MetricId::inner_product) length = std::max(length, typical_length(x, queries));
    // The sampled rows are all alike, but others may differ.
    for (int64_t row = points.begin; row < points.end && length == 0; ++row) {
      length = std::sqrt(finite_square(y, row));
    }
    // For the distribution's tails, so that few rows lie outside the ball.
    constexpr double kHeadroom = 3;
    const double scale = length > 0 ? IntegerBound::kRadius / (kHeadroom * length) : 1;
    bound_ = {metric_, features_, std::clamp(scale, IntegerBound::kMin, IntegerBound::kMax), centre_length};
  }

  // In place of preprocess(), what an earlier one chose.
  void adopt(const IntegerBound& bound, const void* centre) {
    bound_ = bound;
    std::memcpy(centre_, centre, features_ * sizeof(double));
  }

  // Writes the row, negated, into a lane of a tile of queries, unless it is not bounded.
  QueryKind pack_query(const PointCloud& x, int64_t row, int32_t* pairs, QueryTerms& terms) {
    if (metric_ == MetricId::inner_product) {
      read(x, row);
      const double length = std::sqrt(sum<Term::square>(row_, row_));
      if (!is_in_range(length)) return kind_of_odd_query(x, row);
      const double scale = IntegerBound::kRadius / length;
      terms = {.factor = scale * bound_.scale, .offset = sum<Term::product>(row_, centre_)};
      round_row(origin_, -scale);
    } else {
      const double factor = factor_for(read_square(x, row));
      if (factor == 0) return kind_of_odd_query(x, row);
      terms = {.square = round_row(centre_, -factor).square};
    }
    scatter(pairs, kTileQueries);
    return QueryKind::bounded;
  }

  [[gnu::noinline]] void pack_points(const PointCloud& y, Range points, PackedPoints<int32_t> packed) {
    const auto slots = std::bit_ceil(static_cast<uint64_t>(std::min(points.size(), kMaxSeen)));
    std::fill_n(seen_, slots, Seen{.hash = 0, .point = -1});
    for (int64_t first = 0; first < points.size(); first += kPanelPoints) {
      int32_t* panel = packed.from(first, features_).panels;
      const int64_t count = std::min(kPanelPoints, points.size() - first);
      if (count < kPanelPoints) {
        std::fill_n(panel, words_per_point(features_) * kPanelPoints, 0);
        std::fill_n(panel, kPanelPoints, IntegerBound::kPadding);
      }
      for (int64_t point = first; point < first + count; ++point) {
        const uint32_t hash = pack_point(y, points.begin + point, panel + (point - first));
        Seen& seen = seen_[hash & (slots - 1)];
        const bool is_copy = seen.hash == hash && seen.point >= 0 &&
                             y.are_identical(points.begin + seen.point, points.begin + point);
        packed.copies[point] = is_copy ? packed.copies[seen.point] + 1 : 0;
        seen = {.hash = hash, .point = static_cast<int32_t>(point)};
      }
    }
  }

 private:
  static constexpr int64_t kCentreSample = 9;
  static constexpr int64_t kMaxSeen = 4096;

  // A slot of a direct-mapped cache of recent points, which finds the ones that recur often.
  struct Seen {
    uint32_t hash;
    int32_t point;
  };

  struct Rounded {
    int32_t square;
    uint32_t hash;
  };

  static int64_t sampled(Range rows, int64_t i, int64_t count) {
    return rows.begin + (rows.size() * ((2 * i) + 1) / (2 * count));
  }

  static double median(double a, double b, double c) {
    return std::max(std::min(a, b), std::min(std::max(a, b), c));
  }

  static bool is_in_range(double norm) { return norm >= IntegerBound::kMin && norm <= IntegerBound::kMax; }

  // In vector order.
  template <Term Kind>
  double sum(const double* a, const double* b) const {
    std::array<Doubles, 2> sums{};
    for (int64_t f = 0; f < padded_; f += 2 * kLanes<double>) {
      sums[0] += term<Kind>(load(a + f), load(b + f));
      sums[1] += term<Kind>(load(a + f + kLanes<double>), load(b + f + kLanes<double>));
    }
    return sum_of_lanes(sums[0] + sums[1]);
  }

  // By cosine it is a unit vector, or starts with NaN if the norm is out of range.
  void read(const PointCloud& cloud, int64_t row) {
    cloud.read(row, row_);
    if (metric_ == MetricId::cosine) normalise();
  }

  [[gnu::noinline]] void normalise() {
    double* row = row_;
    const double norm = std::sqrt(sum<Term::square>(row, row));
    if (!is_in_range(norm)) {
      row[0] = std::numeric_limits<double>::quiet_NaN();
      return;
    }
    for (int64_t f = 0, end = padded_; f < end; f += kLanes<double>) {
      store(row + f, load(row + f) * (1 / norm));
    }
  }

  // Returns the row's squared distance from the centre.
  double read_square(const PointCloud& cloud, int64_t row) {
    read(cloud, row);
    return sum<Term::squared_difference>(row_, centre_);
  }

  double finite_square(const PointCloud& cloud, int64_t row) {
    const double square = read_square(cloud, row);
    return std::isfinite(square) ? square : 0;
  }

  // A median of medians, which a few outliers cannot move.
  void find_centre(const PointCloud& y, Range points) {
    Scratch scratch;
    auto* sample = scratch.take<double>(kCentreSample * features_);
    for (int64_t i = 0; i < kCentreSample; ++i) {
      read(y, sampled(points, i, kCentreSample));
      std::copy_n(row_, features_, sample + (i * features_));
    }
    for (int64_t f = 0; f < features_; ++f) {
      std::array<double, kCentreSample> values{};
      for (int64_t i = 0; i < kCentreSample; ++i) {
        const double value = sample[(i * features_) + f];
        values[i] = std::isfinite(value) ? value : 0;
      }
      centre_[f] = median(median(values[0], values[3], values[6]), median(values[1], values[4], values[7]),
                          median(values[2], values[5], values[8]));
    }
  }

  // A distance from the centre that about nine rows in ten stay within.
  [[gnu::noinline]] double typical_length(const PointCloud& cloud, Range rows) {
    std::array<double, 32> squares{};
    const int64_t count = std::min(std::ssize(squares), rows.size());
    for (int64_t i = 0; i < count; ++i) squares[i] = finite_square(cloud, sampled(rows, i, count));
    for (int64_t i = 0; i < count / 10; ++i) *std::ranges::max_element(squares) = 0;
    return std::sqrt(std::ranges::max(squares));
  }

  // What to multiply a row by, given its squared distance from the centre. 0 if it cannot be bounded.
  double factor_for(double square) const {
    constexpr double kRadius = IntegerBound::kRadius;
    if (square * (bound_.scale * bound_.scale) <= kRadius * kRadius) [[likely]] {
      return bound_.scale;
    }
    const double length = std::sqrt(square);
    // Projection would change an inner product.
    return metric_ != MetricId::inner_product && bound_.scale * length <= IntegerBound::kMaxLength
               ? kRadius / length
               : 0;
  }

  // Writes the bias and the features into a lane of a panel, and returns a hash of the row.
  uint32_t pack_point(const PointCloud& y, int64_t row, int32_t* lane) {
    const double square = read_square(y, row);
    uint64_t key = 0;
    if (const double factor = factor_for(square); factor != 0) {
      const Rounded rounded = round_row(centre_, factor);
      *lane = metric_ == MetricId::inner_product ? 0 : rounded.square / 2;
      key = rounded.hash;
    } else {
      *lane = bias_of_odd_point(y, row);
      key = static_cast<uint32_t>(*lane);
      std::fill_n(integers_, padded_, 0);
    }
    scatter(lane + kPanelPoints, kPanelPoints);
    key ^= std::bit_cast<uint64_t>(square);
    return (key ^ (key >> 32U)) * 0x9e3779b97f4a7c15U >> 32U;
  }

  [[gnu::cold]] int32_t bias_of_odd_point(const PointCloud& y, int64_t row) {
    y.read(row, row_);
    for (int64_t f = 0; f < features_; ++f) {
      // An infinite inner product can be the best.
      if (metric_ == MetricId::inner_product ? is_nan(row_[f]) : !std::isfinite(row_[f])) {
        return IntegerBound::kLast;
      }
    }
    return IntegerBound::kUnbounded;
  }

  [[gnu::cold]] QueryKind kind_of_odd_query(const PointCloud& x, int64_t row) {
    x.read(row, row_);
    for (int64_t f = 0; f < features_; ++f) {
      if (row_[f] != 0) return QueryKind::unbounded;
    }
    return metric_ == MetricId::euclidean ? QueryKind::unbounded : QueryKind::zero;
  }

  [[gnu::always_inline]] Rounded round_row(const double* centre, double factor) {
    constexpr int32_t kShift = 32768;  // Makes every value positive, so that truncation rounds down.
    const double* row = row_;
    int16_t* integers = integers_;
    const auto round = [&](int64_t f) {
      const Doubles shifted = ((load(row + f) - load(centre + f)) * factor) + (kShift + 0.5);
      return __builtin_convertvector(shifted, Vector<int32_t, kLanes<double>>);
    };
    Ints squares{};
    Words hashes{};
    for (int64_t f = 0, end = padded_; f < end; f += kLanes<float>) {
      const Ints rounded = Ints(joined(round(f), round(f + kLanes<double>))) - kShift;
      const Words low = Words(rounded) & 0xffffU;
      store(integers + f, shorten(low));
      squares = add_pair_products(Ints(low), Ints(low), squares);
      hashes += (hashes << 1U) + low;
    }
    return {sum_of_lanes(squares), sum_of_lanes(hashes << lane_numbers<uint32_t>())};
  }

  void scatter(int32_t* pairs, int64_t stride) const {
    const int16_t* integers = integers_;
    for (int64_t f = 0, end = features_; f < end; f += 2, pairs += stride) {
      std::memcpy(pairs, integers + f, sizeof *pairs);
    }
  }

  MetricId metric_;
  int64_t features_, padded_;
  double *origin_, *centre_, *row_;  // Padded with zeros.
  int16_t* integers_;
  Seen* seen_;
  IntegerBound bound_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

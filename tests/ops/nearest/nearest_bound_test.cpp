#include "cuda/nearest/fallback/interval.h"
#include "tests/ops/nearest/nearest_filter_testing.h"

// The filter's error bound, against the errors that really occur.
namespace backreel::testing {
namespace {

using namespace detail::gpu::nearest;
using detail::Override;

Tensor lengths(const Tensor& rows) { return sqrt(sum(square(rows), 1)); }

// No GPU errs by as much as the assumptions allow, so here an adversary does. Its errors are those that the
// manual derives, before any slack.
CPU_TEST("nearest bound: the threshold holds against the worst errors that it allows") {
  constexpr int64_t kCases = 500;
  const Options wide{.dtype = f64};
  double max_used = 0;
  for_each_seed(40, [&] {
    const int64_t features = any_of(std::array{1, 2, 3});
    const int64_t columns = any_of(std::array{3, 200, 100'000});
    const ErrorBound bound = ErrorBound::for_features(columns);
    const double underflow = 0x1p-25 * std::sqrt(columns);
    const double accumulation = 0x1p-20 * ((1.25 * static_cast<double>(packed_slices(columns))) + 1.625);
    const auto any_rows = [&] {
      return randn({kCases, features}, wide) * exp(3 * randn({kCases, 1}, wide) - 3);
    };
    const auto unit = [](const Tensor& rows) { return rows / lengths(rows).unsqueeze(1); };
    const auto moved = [&](const Tensor& rows, const Tensor& way) {
      return rows + (unit(way) * ((0x1p-11 * lengths(rows)) + underflow).unsqueeze(1));
    };
    // The winner and its rival tie. Packing takes the first away from the query, and brings the second
    // nearer.
    const Tensor winner = any_rows();
    const Tensor step = any_rows();
    const Tensor query = winner + step;
    const Tensor rival =
        query + (unit(any_bool() ? any_rows() : any_rows() - query) * lengths(step).unsqueeze(1));
    const Tensor x = moved(query, rival - winner + (1e-30 * step));
    const Tensor far = moved(winner, -step);
    const Tensor near = moved(rival, query - rival);

    const auto a = lengths(x).to_vector<double>();
    const auto far_length = lengths(far).to_vector<double>();
    const auto near_length = lengths(near).to_vector<double>();
    const auto far_distance = sum(square(x - far), 1).to_vector<double>();
    const auto near_distance = sum(square(x - near), 1).to_vector<double>();
    for (int64_t i = 0; i < kCases; ++i) {
      const auto error = [&](double length) { return accumulation * (std::pow(a[i] + length, 2) + 1); };
      const auto lowest = static_cast<float>(std::max(near_distance[i] - error(near_length[i]), 0.0));
      const auto radius = static_cast<float>(std::max(far_length[i], near_length[i]));
      const double threshold = bound.threshold(lowest, static_cast<float>(a[i]), radius);
      max_used = std::max(max_used, (far_distance[i] + error(far_length[i]) - lowest) / (threshold - lowest));
    }
  });
  CHECK(max_used < 1);
  CHECK(max_used > 0.9);
}

CPU_TEST("nearest bound: it covers a row that f16 rounds to zero") {
  const Tensor row = full({1, 200}, 0x1p-25, {.dtype = f64});
  REQUIRE(lengths(row.to(f16).to(f64)).item<double>() == 0);
  CHECK(lengths(row).item<double>() < ErrorBound::for_features(200).packing_error(0));
}

CPU_TEST("nearest bound: points too long to pack are ruled out only where they must be farther") {
  const ErrorBound bound = ErrorBound::for_features(64);
  for (const float length : {0.0F, 100.0F, 9000.0F}) {
    const float gap = kMaxPackedLength - length;
    CHECK_FALSE(bound.rules_out_excluded(gap * gap, length));
    CHECK(bound.rules_out_excluded(0.8F * gap * gap, length));
  }
}

// The threshold of an inner product allows twice this, once for each of two points.
CPU_TEST("nearest bound: an inner product's error covers the worst that packing and tensor cores may do") {
  for (const int64_t features : {1, 200, 100'000}) {
    for (const double radius : {1e-3, 300.0, double{kMaxProductLength}}) {
      const double underflow = 0x1p-25 * std::sqrt(features);
      const auto before_packing = [&](double length) { return (length * (1 + 0x1p-11)) + underflow; };
      const double terms = 2 * kProductQueryLength * radius;
      const double worst =
          (2 * before_packing(kProductQueryLength) * before_packing(radius)) - terms +
          (0x1p-19 * ((static_cast<double>(packed_slices(features)) * terms) + kProductOffset));
      const double allowed =
          ErrorBound::for_features(features).product_error(kProductQueryLength, static_cast<float>(radius));
      CHECK((worst < allowed && allowed < 2.1 * worst));
    }
  }
}

// One ulp of f32 would hide a bound that was too small, so in most cases the distance is lost in
// cancellation.
CPU_TEST("nearest bound: the second filter's interval holds the exact distance, and is narrow") {
  for_each_seed(150, [] {
    const int features = any_of(std::array{1, 3, 70, 3000});
    const double scale = any_of(std::array{1e-25, 1.0, 1.0, 1e25});
    const Tensor x = scale * (any_of(std::array{0, 1, 1'000'000}) + randn({1, features}));
    const Tensor y = x + (any_of(std::array{0.0, 1e-7, 1e-4, 1.0}) * scale * randn({1, features}));
    const auto norm = [](const Tensor& row) { return Norm::of(lengths(row.to(f64)).item<double>()); };
    for (const Metric metric : kMetrics) {
      INFO(metric_name(metric));
      const Interval interval =
          interval_around(static_cast<detail::MetricId>(metric), sum(x.to(f64) * y.to(f64)).item<double>(),
                          norm(x), norm(y), features);
      const auto exact = expected_knn(x, y, 1, {.metric = metric}).distances.item<float>();
      CHECK((interval.lower <= exact && exact <= interval.upper));
      const double terms = metric == Metric::cosine ? 1 : std::pow(norm(x).value + norm(y).value, 2);
      if (scale == 1) CHECK(interval.upper - interval.lower <= (2e-7 * std::abs(exact)) + (1e-11 * terms));
    }
  });
}

CPU_TEST("nearest bound: estimates that f32 could have put in the wrong order decide nothing") {
  for (const int features : {33, 770, 100'000}) {
    const float error = 0x1p-24F * static_cast<float>(features + 2);
    CHECK_FALSE(is_surely_less(1 - error, 1 + error, features));
    CHECK(is_surely_less(1, 1 + (8 * error), features));
    CHECK_FALSE(is_surely_less(0, 0x1p-149F * static_cast<float>(features), features));
    CHECK_FALSE(is_surely_less(std::numeric_limits<float>::max(), kInfinity, features));
  }
}

// Each query has two points at nearly the same distance, so rounding decides which scores better.
std::pair<Tensor, Tensor> near_ties(int64_t features, Device device) {
  const Tensor x = normal({400, features}, device);
  const Tensor step = 0.03 * normal(x.shape(), device);
  return {x, cat({x + step, x - step}, 0)};
}

GPU_TEST("nearest bound: one made too small gives wrong answers") {
  const auto [x, y] = near_ties(3, device);
  // Sets of four that nearly tie, for every metric.
  const Tensor close =
      y.unsqueeze(0).expand({4, 800, 3}).reshape({-1, 3}) + (3e-4 * normal({3200, 3}, device));
  const auto expect_wrong_only_if_shrunk = [&, &x = x](const Tensor& points, int64_t k, Metric metric,
                                                       float factor) {
    INFO(metric_name(metric), ", k ", k);
    const Tensor expected = reference::knn(x, points, k, {.metric = metric}).indices.to(device);
    const auto wrong_answers = [&] {
      return sum(knn(x, points, k, {.metric = metric}).indices != expected).item<int64_t>();
    };
    CHECK(wrong_answers() == 0);
    const Override shrunk(detail::kernel_override.bound_scale, factor);
    CHECK(wrong_answers() > 0);
  };
  with_each_filter([&, &y = y] {
    expect_wrong_only_if_shrunk(y, 1, Metric::euclidean, 0.25F);
    for (const Metric metric : kMetrics) expect_wrong_only_if_shrunk(close, 2, metric, 0.01F);
  });
}

#ifdef BACKREEL_TESTS_HAVE_CUDA
// As f16 [rows, features] on the CPU.
Tensor unpack(const PackedRows& packed, int64_t rows, int64_t features) {
  const int64_t chunks = 2 * int64_t{packed.slices};
  const Tensor tiles = empty(
      {detail::divide_up(rows, kPackedTileRows), chunks, kPackedTileRows, kChunkColumns}, {.dtype = f16});
  REQUIRE(cudaMemcpy(tiles.raw_data(), packed.bytes, tiles.numel() * sizeof(Half), cudaMemcpyDeviceToHost) ==
          cudaSuccess);
  return tiles.transpose(1, 2).reshape({-1, chunks * kChunkColumns}).slice(0, 0, rows).slice(1, 0, features);
}

// The largest error of each kind, as a fraction of its bound.
struct Ratios {
  double packing = 0, score = 0, threshold = 0;
};

void measure(const FilterParams& filter, const Tensor& x, const Tensor& y, Ratios& worst) {
  const int64_t features = x.size(1);
  const BatchStats stats = download(filter.points.stats, 1)[0];
  const Tensor packed_x = unpack(filter.packed_x, x.size(0), features).to(f64) / -2;
  const Tensor packed_y = unpack(filter.points.rows, y.size(0), features).to(f64);
  const Tensor packed = cat({packed_x, packed_y}, 0);
  const Tensor unrounded =
      (cat({x, y}, 0).to(f64) - tensor(download(filter.points.centres, features)).to(f64)) * stats.scale;
  const auto length = lengths(packed).to_vector<float>();
  const auto moved = lengths(packed - unrounded).to_vector<double>();
  for (size_t row = 0; row < length.size(); ++row) {
    worst.packing = std::max(worst.packing, moved[row] / filter.bound.packing_error(length[row]));
  }

  const std::vector<QueryState> states = download(filter.queries, x.size(0));
  const Nearest packed_nearest = reference::nearest_with_distances(packed_x, packed_y);
  const auto lowest = packed_nearest.squared_distances.to_vector<double>();
  const auto point_length = lengths(index_select(packed_y, 0, packed_nearest.indices)).to_vector<float>();
  const Tensor winners = index_select(packed_y, 0, reference::nearest(x, y));
  const auto winner = sum(square(packed_x - winners), 1).to_vector<double>();
  for (size_t query = 0; query < states.size(); ++query) {
    const QueryState& state = states[query];
    REQUIRE(state.is_filtered());
    const double error = std::abs(state.kth_score - lowest[query]);
    worst.score = std::max(worst.score, error / filter.bound.score_error(state.length, point_length[query]));
    const double threshold = filter.bound.threshold(state.kth_score, state.length, stats.radius);
    worst.threshold =
        std::max(worst.threshold, (winner[query] - state.kth_score) / (threshold - state.kth_score));
  }
}

GPU_TEST("nearest bound: real errors on hard data stay within it [slow]") {
  with_each_filter([&] {
    Ratios worst;
    const auto search = [&](const Tensor& x, const Tensor& y) {
      const Device cpu = Device::cpu();
      inspect_search([&](const FilterParams& filter) { measure(filter, x.to(cpu), y.to(cpu), worst); }, x, y);
    };
    // On one SM, long rows are packed as in a large search.
    for (const auto& [features, multiprocessors] :
         {std::pair{1, 100}, {2, 100}, {12, 100}, {60, 100}, {200, 100}, {200, 1}, {770, 1}}) {
      const detail::Override forced(detail::kernel_override.multiprocessors, multiprocessors);
      const auto [x, y] = near_ties(features, device);
      search(x, y);
      search(x + 1000, y + 1000);
      // Tensor cores truncate the bits of small terms beside a large one. Here those all have one sign, and
      // the large terms cancel.
      const Tensor signs = floats({-1, 0, 1}, {3, 1, 1}, device).expand({3, 100, 1}).reshape({300, 1});
      const Tensor amplitudes = signs + (0.01 * normal({300, 1}, device));
      for (int exponent = 0; exponent <= 14; ++exponent) {
        const Tensor pattern = std::ldexp(0.7, -exponent) * (1 + rand({1, features}, {.device = device}));
        pattern.select(1, 0).fill_(1.45);
        search(amplitudes * pattern * 1.001, amplitudes * pattern);
        // With one near point, not too near, the minimum score shows an error of either sign in full.
        search(1.1 * amplitudes * pattern, signs * pattern);
      }
    }
    INFO("packing ", worst.packing, ", score ", worst.score, ", threshold ", worst.threshold);
    CHECK(std::max({worst.packing, worst.score, worst.threshold}) < 1);
    // Else the data would not be hard.
    CHECK((worst.packing > 0.9 && worst.score > 0.01 && worst.threshold > 0.3));
  });
}
#endif

}  // namespace
}  // namespace backreel::testing

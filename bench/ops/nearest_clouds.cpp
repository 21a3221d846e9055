#include "bench/ops/nearest_clouds.h"

#include <backreel/elementwise.h>

#include <limits>

#include "bench/harness/checking.h"
#include "bench/harness/draws.h"

namespace bench {
namespace {

br::Options options_of(const br::Tensor& points) {
  return {.dtype = points.dtype(), .device = points.device()};
}

br::Tensor drawn_rows(const br::Tensor& source, std::int64_t count) {
  return pick(source, 0, draw_below(source.size(0), count));
}

br::Tensor duplicated(const br::Tensor& points) {
  constexpr std::int64_t kCopies = 32;
  return drawn_rows(points.slice(0, 0, (points.size(0) + kCopies - 1) / kCopies), points.size(0));
}

br::Tensor repeated(const br::Tensor& point, const br::Tensor& like) {
  return point.expand(like.shape()).contiguous();
}

// From 0 to limit - 1.
br::Tensor random_integers(std::int64_t limit, const br::Tensor& like) {
  return br::randint(0, limit, like.shape(), {.dtype = br::i32, .device = like.device()}).to(like.dtype());
}

// The distance from 1 to the next value.
double epsilon_of(br::DType dtype) {
  if (dtype == br::f32) return 0x1p-23;
  return dtype == br::f16 ? 0x1p-10 : 0x1p-7;
}

// Each coordinate stays or moves to a neighbouring value, since 0.7 to 1.4 ulps round to one.
br::Tensor moved_by_an_ulp(const br::Tensor& points) {
  const br::Tensor steps = random_integers(3, points).to(br::f64) - 1;
  return (points.to(br::f64) * (1 + (0.7 * epsilon_of(points.dtype()) * steps))).to(points.dtype());
}

br::Tensor with_some_rows(double value, double share, const br::Tensor& points) {
  return br::where(br::rand({points.size(0), 1}, {.device = points.device()}) < share, value, points);
}

}  // namespace

Names usual_cloud_variants() {
  return {"normal", "offset", "clusters", "tight-clusters", "zero-rows", "outlier"};
}

Names hard_cloud_variants() {
  return {"duplicates", "near-duplicates", "identical", "lattice", "one-ulp",    "tiny-scale",
          "huge-scale", "mixed-scales",    "nan",       "inf",     "far-queries"};
}

Names all_cloud_variants() {
  Names all = usual_cloud_variants();
  for (const std::string& name : hard_cloud_variants()) all.push_back(name);
  return all;
}

Clouds make_variant(const std::string& variant, const Clouds& normal) {
  using Limits = std::numeric_limits<double>;
  const auto& [x, y] = normal;
  if (variant == "offset") return {x + 1000, y + 1000};
  if (variant == "clusters" || variant == "tight-clusters") {
    const double spread = variant == "clusters" ? 0.05 : 0.001;
    const br::Tensor centres = br::randn({100, x.size(1)}, options_of(x));
    return {drawn_rows(centres, x.size(0)) + (spread * x), drawn_rows(centres, y.size(0)) + (spread * y)};
  }
  if (variant == "zero-rows") return {with_some_rows(0, 0.1, x), with_some_rows(0, 0.1, y)};
  if (variant == "outlier") y.select(0, 0).fill_(1e4);
  if (variant == "duplicates") return {x, duplicated(y)};
  if (variant == "near-duplicates") return {x, moved_by_an_ulp(duplicated(y))};
  if (variant == "identical") return {x, repeated(y.select(0, 0), y)};
  if (variant == "lattice") return {random_integers(3, x) + 0.5, random_integers(4, y)};
  if (variant == "one-ulp") {
    return {moved_by_an_ulp(repeated(y.select(0, 0), x)), moved_by_an_ulp(repeated(y.select(0, 0), y))};
  }
  if (variant == "tiny-scale") return {1e-30 * x, 1e-30 * y};
  if (variant == "huge-scale") return {1e30 * x, 1e30 * y};
  if (variant == "mixed-scales") {
    const br::Tensor scales = br::exp(br::linspace(std::log(1e-4), std::log(1e4), x.size(1), options_of(x)));
    return {scales * x, scales * y};
  }
  if (variant == "nan" || variant == "inf") {
    const double value = variant == "nan" ? Limits::quiet_NaN() : Limits::infinity();
    return {with_some_rows(value, 0.01, x), with_some_rows(value, 0.01, y)};
  }
  if (variant == "far-queries") return {300 * x, y};
  return normal;
}

}  // namespace bench

#include <backreel/reference.h>

#include <Eigen/Geometry>

#include <array>
#include <cmath>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

std::vector<double> frequencies_of(const Checks& check, const Tensor& x, const RopeOptions& options) {
  check.rank("x", x, 4, "[B, T, H, D]");
  const int64_t pairs = x.size(3) / 2;
  if (options.frequencies.defined()) {
    check.that(options.frequencies.dim() == 1 && options.frequencies.numel() <= pairs,
               "frequencies must be [n], with n at most ", pairs, ", but is ", about(options.frequencies));
    return options.frequencies.to_vector<double>();
  }
  check.that(x.size(3) % 2 == 0, "D must be even, but x is ", about(x));
  std::vector<double> frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i) {
    frequencies[i] = std::pow(options.theta, -static_cast<double>(i) / static_cast<double>(pairs));
  }
  return frequencies;
}

// Two features of one head of one token.
struct Pair {
  int64_t row, index;
  std::array<int64_t, 2> columns;
  double position;
  Eigen::Rotation2Dd rotation;

  Eigen::Vector2d in(const HostMatrix& features) const { return features.matrix()(row, columns); }
  void set(const HostMatrix& features, const Eigen::Vector2d& values) const {
    features.matrix()(row, columns) = values;
  }
};

void for_each_pair(const Checks& check, const Tensor& x, const Tensor& positions, const RopeOptions& options,
                   const auto& body) {
  const std::vector<double> frequencies = frequencies_of(check, x, options);
  const int64_t pairs = std::ssize(frequencies);
  check.defined("positions", positions);
  const std::vector<int64_t> places = integers(
      check, "positions", positions, positions.dim() == 1 ? Shape{x.size(1)} : Shape{x.size(0), x.size(1)});
  for (int64_t row = 0; row < x.size(0) * x.size(1) * x.size(2); ++row) {
    const auto position = static_cast<double>(places[row / x.size(2) % std::ssize(places)]);
    for (int64_t i = 0; i < pairs; ++i) {
      const auto columns = options.interleaved ? std::array{2 * i, (2 * i) + 1} : std::array{i, i + pairs};
      body(Pair{row, i, columns, position, Eigen::Rotation2Dd(position * frequencies[i])});
    }
  }
}

}  // namespace

Tensor rope(const Tensor& x, const Tensor& positions, const RopeOptions& options) {
  const HostMatrix y(x.detach().clone());
  for_each_pair(Checks("reference::rope"), x, positions, options,
                [&](const Pair& pair) { pair.set(y, pair.rotation * pair.in(y)); });
  return y.tensor();
}

// As its angle grows, a rotated pair (a, b) moves along (-b, a).
RopeGrads rope_backward(const Tensor& dy, const Tensor& x, const Tensor& positions,
                        const RopeOptions& options) {
  constexpr Checks check("reference::rope_backward");
  check.that(dy.shape() == x.shape(), "dy must be ", x.shape(), ", but is ", about(dy));
  const HostMatrix in(x);
  const HostMatrix dx(dy.detach().clone());
  const HostMatrix dfrequencies = HostMatrix::zeros({std::ssize(frequencies_of(check, x, options))});
  for_each_pair(check, x, positions, options, [&](const Pair& pair) {
    const Eigen::Vector2d y = pair.rotation * pair.in(in);
    const Eigen::Vector2d grad = pair.in(dx);
    dfrequencies.matrix()(0, pair.index) += pair.position * grad.dot(Eigen::Vector2d(-y[1], y[0]));
    pair.set(dx, pair.rotation.inverse() * grad);
  });
  return {.dx = dx.tensor(), .dfrequencies = dfrequencies.tensor()};
}

}  // namespace backreel::reference

#include <backreel/reference.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

using Array = Eigen::ArrayXd;

// The elements in row-major order. The tensor must have the given shape.
Array elements(const Checks& check, const Tensor& values, const Shape& shape) {
  check.that(values.defined() && values.shape() == shape, "a tensor must be ", shape, ", but is ",
             about(values));
  const std::vector<double> numbers = values.to_vector<double>();
  return Array::Map(numbers.data(), std::ssize(numbers));
}

Tensor shaped(const Array& values, const Shape& shape) {
  return tensor(std::vector<double>(values.data(), values.data() + values.size()), shape);
}

// f(x) for each element, times `factor` if there is one.
Tensor mapped(const char* op, const Tensor& x, const std::function<double(double)>& f,
              const Tensor& factor = {}) {
  const Checks check(op);
  Array values = elements(check, x, x.shape()).unaryExpr(f);
  if (factor.defined()) values *= elements(check, factor, x.shape());
  return shaped(values, x.shape());
}

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;
double tanh_in_gelu(double x) { return std::tanh(kGeluScale * (x + (kGeluCubic * x * x * x))); }

Tensor triangle(const Checks& check, const Tensor& x, const std::function<bool(int64_t diagonal)>& keeps) {
  check.that(x.dim() >= 2, "x must be [..., rows, columns], but is ", about(x));
  Array values = elements(check, x, x.shape());
  for (int64_t i = 0; i < values.size(); ++i) {
    if (!keeps((i % x.size(-1)) - (i / x.size(-1) % x.size(-2)))) values[i] = 0;
  }
  return shaped(values, x.shape());
}

// A tensor's elements as a matrix, with a row for each result of a reduction over some of its axes.
class Grouped {
 public:
  Grouped(const Checks& check, const Tensor& x, const std::vector<int>& dims)
      : check_(check), shape_(x.shape()), kept_(shape_) {
    for (const int dim : dims) kept_[check.axis(dim, x)] = 1;
    const int64_t count = std::accumulate(kept_.begin(), kept_.end(), int64_t{1}, std::multiplies{});
    rows_ = arange(count).reshape(kept_).expand(shape_).to_vector<int64_t>();
    std::vector<int64_t> filled(count);
    for (const int64_t row : rows_) columns_.push_back(filled[row]++);
    values = Matrix(count, count == 0 ? 0 : x.numel() / count);
    values = arranged(x);
  }

  Matrix values;

  const Shape& kept() const { return kept_; }

  // The same for another tensor of this shape, and back.
  Matrix arranged(const Tensor& other) const {
    const Array flat = elements(check_, other, shape_);
    Matrix matrix(values.rows(), values.cols());
    for (int64_t i = 0; i < flat.size(); ++i) matrix(rows_[i], columns_[i]) = flat[i];
    return matrix;
  }
  Tensor restored(const Matrix& matrix) const {
    Array flat(matrix.size());
    for (int64_t i = 0; i < flat.size(); ++i) flat[i] = matrix(rows_[i], columns_[i]);
    return shaped(flat, shape_);
  }

 private:
  Checks check_;
  Shape shape_, kept_;
  std::vector<int64_t> rows_, columns_;
};

// A reduction's result, and its derivative by each element.
struct Reduced {
  double value;
  Array slopes;
};

Reduced reduced(ReduceOp op, const Array& x) {
  const auto count = static_cast<double>(x.size());
  if (op == ReduceOp::sum) return {x.sum(), Array::Ones(x.size())};
  if (op == ReduceOp::mean) return {x.sum() / count, Array::Constant(x.size(), 1 / count)};
  if (op == ReduceOp::norm) {
    const double length = x.matrix().stableNorm();
    return {length, x / (length == 0 ? 1 : length)};
  }
  Checks("reference::reduce").that(count > 0, "there must be an element to reduce");
  const double extreme = op == ReduceOp::amin ? x.minCoeff() : x.maxCoeff();
  if (op == ReduceOp::logsumexp) {
    const Array exps = (x - extreme).exp();
    return {extreme + std::log(exps.sum()), exps / exps.sum()};
  }
  const Array ties = (x == extreme).cast<double>();
  return {extreme, ties / ties.sum()};
}

}  // namespace

Tensor rsqrt(const Tensor& x) {
  return mapped("reference::rsqrt", x, [](double v) { return std::pow(v, -0.5); });
}
Tensor rsqrt_backward(const Tensor& dy, const Tensor& x) {
  return mapped("reference::rsqrt_backward", x, [](double v) { return -std::pow(v, -1.5) / 2; }, dy);
}

// Past 40, the two differ by less than a double can show.
Tensor softplus(const Tensor& x) {
  return mapped("reference::softplus", x, [](double v) { return v > 40 ? v : std::log1p(std::exp(v)); });
}
Tensor softplus_backward(const Tensor& dy, const Tensor& x) {
  return mapped("reference::softplus_backward", x, logistic, dy);
}

Tensor gelu_tanh(const Tensor& x) {
  return mapped("reference::gelu_tanh", x, [](double v) { return v * (1 + tanh_in_gelu(v)) / 2; });
}
Tensor gelu_tanh_backward(const Tensor& dy, const Tensor& x) {
  const auto slope = [](double v) {
    const double t = tanh_in_gelu(v);
    return (1 + t + (v * (1 - (t * t)) * kGeluScale * (1 + (3 * kGeluCubic * v * v)))) / 2;
  };
  return mapped("reference::gelu_tanh_backward", x, slope, dy);
}

Tensor pow(double base, const Tensor& exponent) {
  return mapped("reference::pow", exponent, [base](double v) { return std::pow(base, v); });
}
Tensor pow_backward(const Tensor& dy, double base, const Tensor& exponent) {
  const auto slope = [base](double v) {
    return base == 0 && v >= 0 ? 0 : std::pow(base, v) * std::log(base);
  };
  return mapped("reference::pow_backward", exponent, slope, dy);
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  return mapped("reference::swiglu", gate, [](double v) { return v * logistic(v); }, up);
}
SwigluGrads swiglu_backward(const Tensor& dy, const Tensor& gate, const Tensor& up) {
  const char* const op = "reference::swiglu_backward";
  const auto slope = [](double v) { return logistic(v) * (1 + (v * logistic(-v))); };
  return {.dgate = mapped(op, dy, std::identity{}, mapped(op, gate, slope, up)),
          .dup = reference::swiglu(gate, dy)};
}

Tensor dropout(const Tensor& x, double p, const Tensor& keep) {
  constexpr Checks check("reference::dropout");
  const Array scaled = elements(check, x, x.shape()) / (1 - p);
  return shaped((elements(check, keep, x.shape()) != 0).select(scaled, 0), x.shape());
}

Tensor tril(const Tensor& x, int64_t diagonal) {
  return triangle(Checks("reference::tril"), x, [diagonal](int64_t own) { return own <= diagonal; });
}
Tensor triu(const Tensor& x, int64_t diagonal) {
  return triangle(Checks("reference::triu"), x, [diagonal](int64_t own) { return own >= diagonal; });
}

Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, int dim) {
  constexpr Checks check("reference::split");
  const Grouped whole(check, x, {dim});
  Tensors parts;
  int64_t first = 0;
  for (const int64_t size : sizes) {
    check.that(size >= 0 && size <= x.size(dim) - first, "the sizes must lie within ", about(x));
    Shape shape = x.shape();
    shape[check.axis(dim, x)] = size;
    const Grouped part(check, zeros(shape), {dim});
    parts.push_back(part.restored(whole.values.middleCols(first, size)));
    first += size;
  }
  return parts;
}

Tensor split_backward(const Tensors& dy, int dim) {
  constexpr Checks check("reference::split_backward");
  check.that(!dy.empty(), "there must be a part");
  Shape shape = dy[0].shape();
  Matrix joined = Grouped(check, dy[0], {dim}).values;
  for (size_t i = 1; i < dy.size(); ++i) {
    const Matrix part = Grouped(check, dy[i], {dim}).values;
    check.that(part.rows() == joined.rows(), about(dy[i]), " does not fit ", about(dy[0]));
    joined.conservativeResize(Eigen::NoChange, joined.cols() + part.cols());
    joined.rightCols(part.cols()) = part;
    shape[check.axis(dim, dy[0])] += dy[i].size(dim);
  }
  return Grouped(check, zeros(shape), {dim}).restored(joined);
}

Sorted sort(const Tensor& x, const SortOptions& options) {
  const auto [values, indices] =
      reference::topk(x, x.size(options.dim), {.dim = options.dim, .largest = options.descending});
  return {.values = values, .indices = indices};
}

Tensor sort_backward(const Tensor& dy, const Tensor& x, const SortOptions& options) {
  const Grouped sources(Checks("reference::sort_backward"), reference::sort(x, options).indices,
                        {options.dim});
  const Matrix grads = sources.arranged(dy);
  Matrix dx = grads;
  for (int64_t row = 0; row < dx.rows(); ++row) {
    for (int64_t i = 0; i < dx.cols(); ++i) dx(row, std::llround(sources.values(row, i))) = grads(row, i);
  }
  return sources.restored(dx);
}

Tensor bincount(const Tensor& x, int64_t length, const Tensor& weights) {
  constexpr Checks check("reference::bincount");
  const std::vector<int64_t> bins = integers(check, "x", x, x.shape());
  const Array terms = elements(check, weights.defined() ? weights : ones(x.shape()), x.shape());
  check.size({length});
  Array sums = Array::Zero(length);
  for (int64_t i = 0; i < terms.size(); ++i) {
    check.that(bins[i] >= 0 && bins[i] < length, "x must be from 0 to ", length - 1, ", but has ", bins[i]);
    sums[bins[i]] += terms[i];
  }
  return shaped(sums, {length});
}

Tensor bincount_backward(const Tensor& dy, const Tensor& x) {
  constexpr Checks check("reference::bincount_backward");
  const Array grads = elements(check, dy, {dy.numel()});
  return mapped(check.op(), x, [&](double bin) {
    check.that(bin >= 0 && std::llround(bin) < grads.size(), "x must index ", about(dy), ", but has ", bin);
    return grads[std::llround(bin)];
  });
}

Tensor reduce(ReduceOp op, const Tensor& x, const std::vector<int>& dims) {
  const Grouped groups(Checks("reference::reduce"), x, dims);
  Array results(groups.values.rows());
  for (int64_t row = 0; row < results.size(); ++row) results[row] = reduced(op, groups.values.row(row)).value;
  return shaped(results, groups.kept());
}

Tensor reduce_backward(const Tensor& dy, ReduceOp op, const Tensor& x, const std::vector<int>& dims) {
  constexpr Checks check("reference::reduce_backward");
  const Grouped groups(check, x, dims);
  const Array grads = elements(check, dy, groups.kept());
  Matrix dx = groups.values;
  for (int64_t row = 0; row < dx.rows(); ++row) dx.row(row) = grads[row] * reduced(op, dx.row(row)).slopes;
  return groups.restored(dx);
}

Tensor normalize(const Tensor& x, int dim, double eps) {
  const Grouped groups(Checks("reference::normalize"), x, {dim});
  Matrix y = groups.values;
  for (auto row : y.rowwise()) row /= std::max(reduced(ReduceOp::norm, row).value, eps);
  return groups.restored(y);
}

// With y = x / |x|, dx = (dy - y (y . dy)) / |x|. Below eps the divisor is a constant.
Tensor normalize_backward(const Tensor& dy, const Tensor& x, int dim, double eps) {
  const Grouped groups(Checks("reference::normalize_backward"), x, {dim});
  Matrix dx = groups.arranged(dy);
  for (int64_t row = 0; row < dx.rows(); ++row) {
    const auto [length, y] = reduced(ReduceOp::norm, groups.values.row(row));
    const Array grads = dx.row(row);
    dx.row(row) = (grads - (y * (length < eps ? 0 : (y * grads).sum()))) / std::max(length, eps);
  }
  return groups.restored(dx);
}

}  // namespace backreel::reference

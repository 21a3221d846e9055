#pragma once

#include <backreel/tensor.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace backreel {

/// A float passes if it is equal, or |actual - expected| <= atol * reduce_dim + rtol * |expected|.
struct Tolerance {
  /// The default follows the dtype of `actual`: f8 and f16 1e-3, bf16 0.016, f32 1.3e-6, f64 1e-7.
  std::optional<double> rtol = {};
  /// The default scales with the magnitude of the expected values, so it is 0 where they are all 0.
  std::optional<double> atol = {};
  /// The length of the reduction behind the result. A default atol grows with its square root, up to a limit.
  std::int64_t reduce_dim = 1;
  bool equal_nan = false;  ///< Whether NaN matches NaN.
};

/// Throws unless the shapes are equal and every element passes, after rounding `expected` to the dtype of
/// `actual`, unless it would overflow. Integers are compared exactly. The devices may differ.
void assert_close(const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {});

/// Throws unless dtypes, shapes and values are equal.
void assert_equal(const Tensor& actual, const Tensor& expected, bool equal_nan = false);
/// It takes no tolerance: use assert_close.
void assert_equal(const Tensor&, const Tensor&, double) = delete;

/// rms(actual - expected) / rms(expected), and 0 if they are equal. Equal infinities are left out.
double error_ratio(const Tensor& actual, const Tensor& expected);

/// A table of named comparisons.
class CheckReport {
 public:
  /// One comparison.
  struct Row {
    std::string name;             ///< What was compared.
    Shape shape;                  ///< Of both tensors.
    std::int64_t mismatches = 0;  ///< How many elements are outside the tolerance.
    double max_abs_error = 0;     ///< The largest |actual - expected|.
    double error_ratio = 0;       ///< As from backreel::error_ratio.
  };

  /// Adds a row, judged as assert_close would.
  void add(std::string name, const Tensor& actual, const Tensor& expected, const Tolerance& tolerance = {});
  /// Adds a row that you have judged yourself.
  void add(Row row) { rows_.push_back(std::move(row)); }
  /// In the order in which they were added.
  const std::vector<Row>& rows() const { return rows_; }
  /// Whether any element was compared, and no row has a mismatch.
  bool passed() const;

 private:
  std::vector<Row> rows_;
};

/// Prints a table, with a line for each row.
std::ostream& operator<<(std::ostream& out, const CheckReport& report);

/// Compares backward with finite differences, on f64 copies of the float inputs on their own device. It also
/// tries a strided gradient. It calls the function at least twice for each element, so keep the inputs small.
/// It checks the inputs that require grad, or every float input if none does. It leaves the inputs and their
/// gradients as they were, and gives each call of the function the same random numbers.
[[nodiscard]] CheckReport gradcheck(const Function& function, const Tensors& inputs);

/// Compares the output and gradients with those from the same function on the CPU, in f64, allowing for
/// that function's rounding error. It cannot see a fault that both runs share. It treats inputs and random
/// numbers as gradcheck() does.
[[nodiscard]] CheckReport compare_with_cpu(const Function& function, const Tensors& inputs);

}  // namespace backreel

#include <backreel/creation.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "core/kernels/sequence.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/new_tensor.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace detail {

Tensor new_tensor(const Checks& check, const Shape& shape, const Options& options, DType default_dtype) {
  const DType dtype = options.dtype.value_or(default_dtype);
  check.size(shape);
  check.that(!options.requires_grad || is_arithmetic_float(dtype),
             "requires_grad needs f16, bf16, f32 or f64, but the dtype is ", dtype);
  Tensor result = allocate(shape, dtype, options.device);
  if (options.requires_grad) result.set_requires_grad();
  return result;
}

void check_integer_range(const Checks& check, const Tensor& tensor, int64_t min, int64_t max) {
  check.numeric("the result", tensor);
  if (tensor.dtype() == i64) return;
  check.holds(tensor.dtype(), static_cast<double>(min));
  check.holds(tensor.dtype(), static_cast<double>(max));
}

Tensor from_host(const void* values, size_t count, DType dtype, const Shape& shape, const Options& options) {
  constexpr Checks check("tensor");
  const Span span(check.op());
  check.size(shape);
  check.that(element_count(shape) == static_cast<int64_t>(count), "shape ", shape, " needs ",
             element_count(shape), " values, but ", count, " were given");
  Tensor result = new_tensor(check, shape, options, dtype);
  if (result.dtype() == dtype) {
    upload(result, values);
  } else {
    const Tensor given = allocate(shape, dtype, Device::cpu());
    upload(given, values);
    if (is_integer(result.dtype()) && (result.dtype() != i64 || is_floating_point(dtype))) {
      const Tensor wide = dense(given, f64);
      for (const double value : std::span(wide.data<double>(), count)) {
        check.that(holds_exactly(result.dtype(), std::trunc(value)), result.dtype(), " cannot hold ", value);
      }
    }
    copy_into(result, given);
  }
  return result;
}

namespace {

Tensor constant(const Checks& check, const Shape& shape, double value, const Options& options) {
  const Span span(check.op());
  Tensor result = new_tensor(check, shape, options);
  check.holds(result.dtype(), value);
  fill(result, value);
  return result;
}

// In unsigned arithmetic, where the distance between any two i64 fits.
uint64_t step_count(int64_t start, int64_t end, int64_t step) {
  if (step > 0 ? end <= start : end >= start) return 0;
  const auto distance =
      static_cast<uint64_t>(std::max(start, end)) - static_cast<uint64_t>(std::min(start, end));
  const uint64_t stride = step > 0 ? static_cast<uint64_t>(step) : -static_cast<uint64_t>(step);
  return ((distance - 1) / stride) + 1;
}

}  // namespace
}  // namespace detail

using namespace detail;

Options Tensor::options() const { return {.dtype = dtype(), .device = device()}; }

Tensor empty(const Shape& shape, const Options& options) {
  const Span span("empty");
  return new_tensor(Checks("empty"), shape, options);
}

Tensor zeros(const Shape& shape, const Options& options) {
  return constant(Checks("zeros"), shape, 0, options);
}

Tensor ones(const Shape& shape, const Options& options) {
  return constant(Checks("ones"), shape, 1, options);
}

Tensor full(const Shape& shape, double value, const Options& options) {
  return constant(Checks("full"), shape, value, options);
}

Tensor scalar(double value, const Options& options) { return constant(Checks("scalar"), {}, value, options); }

Tensor empty_like(const Tensor& like) {
  Checks("empty_like").defined("the input", like);
  return empty(like.shape(), like.options());
}

Tensor zeros_like(const Tensor& like) {
  Checks("zeros_like").defined("the input", like);
  return zeros(like.shape(), like.options());
}

Tensor ones_like(const Tensor& like) {
  Checks("ones_like").defined("the input", like);
  return ones(like.shape(), like.options());
}

Tensor detail::arange(int64_t start, int64_t end, int64_t step, const Options& options) {
  constexpr Checks check("arange");
  const Span span(check.op());
  check.that(step != 0, "step must not be 0");
  notify_scalars(start, step);
  const uint64_t steps = step_count(start, end, step);
  const auto count = static_cast<int64_t>(std::min<uint64_t>(steps, std::numeric_limits<int64_t>::max()));
  Tensor result = new_tensor(check, {count}, options, i64);
  if (count == 0) return result;
  const uint64_t last = static_cast<uint64_t>(start) + ((steps - 1) * static_cast<uint64_t>(step));
  check_integer_range(check, result, start, static_cast<int64_t>(last));
  for_each_index(options.device, count, Arange{result.dtype(), result.raw_data(), start, step});
  return result;
}

Tensor linspace(double first, double last, int64_t count, const Options& options) {
  constexpr Checks check("linspace");
  const Span span(check.op());
  Tensor result = new_tensor(check, {count}, options);
  check.floating("the result", result);
  notify_scalars(first, last);
  const int64_t intervals = std::max<int64_t>(count - 1, 1);
  for_each_index(options.device, count, Linspace{result.dtype(), result.raw_data(), first, last, intervals});
  return result;
}

}  // namespace backreel

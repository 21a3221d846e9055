#pragma once

#include <backreel/tensor.h>

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <vector>

namespace backreel {

/// How a new tensor is made: `zeros({2, 3}, {.dtype = bf16, .device = gpu})`.
struct Options {
  std::optional<DType> dtype = {};  ///< By default f32, or the type of the values given.
  Device device = Device::cpu();    ///< Where it is allocated.
  bool requires_grad = false;       ///< Makes it a tracked leaf.
};

/// Uninitialised, for a kernel of your own to fill.
Tensor empty(const Shape& shape, const Options& options = {});
/// Filled with 0.
Tensor zeros(const Shape& shape, const Options& options = {});
/// Filled with 1.
Tensor ones(const Shape& shape, const Options& options = {});
/// Filled with `value`. An integer dtype refuses a value that it cannot hold exactly.
Tensor full(const Shape& shape, double value, const Options& options = {});
/// A tensor of no dimensions.
Tensor scalar(double value, const Options& options = {});

/// @{ An untracked tensor with the shape, dtype and device of `like`.
Tensor empty_like(const Tensor& like);
Tensor zeros_like(const Tensor& like);
Tensor ones_like(const Tensor& like);
/// @}

/// `count` evenly spaced floats, both ends included.
Tensor linspace(double first, double last, std::int64_t count, const Options& options = {});

namespace detail {
Tensor from_host(const void* values, std::size_t count, DType dtype, const Shape& shape,
                 const Options& options);
Tensor arange(std::int64_t start, std::int64_t end, std::int64_t step, const Options& options);
[[noreturn]] void refuse_beyond_i64(const char* op, std::uint64_t value);

template <std::integral T>
std::int64_t as_i64(const char* op, T value) {
  if constexpr (std::numeric_limits<T>::digits == 64) {
    if (value > T{std::numeric_limits<std::int64_t>::max()}) refuse_beyond_i64(op, value);
  }
  return static_cast<std::int64_t>(value);
}
}  // namespace detail

/// @{ The integers in [start, end), `step` apart. The default dtype is i64. For fractions use `linspace`.
Tensor arange(std::integral auto end, const Options& options = {}) {
  return detail::arange(0, detail::as_i64("arange", end), 1, options);
}
Tensor arange(std::integral auto start, std::integral auto end, const Options& options = {}) {
  return detail::arange(detail::as_i64("arange", start), detail::as_i64("arange", end), 1, options);
}
Tensor arange(std::integral auto start, std::integral auto end, std::integral auto step,
              const Options& options = {}) {
  return detail::arange(detail::as_i64("arange", start), detail::as_i64("arange", end),
                        detail::as_i64("arange", step), options);
}
/// @}

/// @{ A copy of `values`, in row-major order, or 1-D without a shape. An integer dtype refuses values beyond
/// its range.
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape, const Options& options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<std::uint8_t> bytes(values.begin(), values.end());
    return detail::from_host(bytes.data(), bytes.size(), boolean, shape, options);
  } else if constexpr (std::is_unsigned_v<T> && sizeof(T) > 1) {
    // These have no dtype of their own.
    if (options.dtype && (is_floating_point(*options.dtype) || options.dtype == boolean)) {
      return tensor(std::vector<double>(values.begin(), values.end()), shape, options);
    }
    std::vector<std::int64_t> widened;
    widened.reserve(values.size());
    for (const T value : values) widened.push_back(detail::as_i64("tensor", value));
    return tensor(widened, shape, options);
  } else {
    return detail::from_host(values.data(), values.size(), dtype_of<T>(), shape, options);
  }
}

template <class T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape, const Options& options = {}) {
  return tensor(std::vector<T>(values), shape, options);
}

template <class T>
Tensor tensor(const std::vector<T>& values, const Options& options = {}) {
  return tensor(values, Shape{static_cast<std::int64_t>(values.size())}, options);
}

template <class T>
Tensor tensor(std::initializer_list<T> values, const Options& options = {}) {
  return tensor(std::vector<T>(values), options);
}
/// @}

}  // namespace backreel

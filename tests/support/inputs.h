#pragma once

#include <backreel/creation.h>

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

// Inputs for tests. All randomness comes from backreel's generator, so a seed names a case on any platform.
namespace backreel::testing {

inline constexpr std::array kFloats{f16, bf16, f32, f64};
inline constexpr std::array kIntegers{u8, i8, i16, i32, i64};
inline constexpr std::array kDTypes{boolean, u8, i8, i16, i32, i64, f8e4m3fn, f8e5m2, f16, bf16, f32, f64};

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Tensor floats(const std::vector<double>& values, const Shape& shape, Device device, DType dtype = f32);
Tensor integers(const std::vector<int64_t>& values, Device device);
Tensor normal(const Shape& shape, Device device, DType dtype = f32);
// On the CPU, with random bytes: so of a float, NaNs of any payload too.
Tensor any_bits(const Shape& shape, DType dtype);
// A tracked handle of its own.
Tensor leaf(const Tensor& values);

// From `low` to `high`, both included.
int64_t any_between(int64_t low, int64_t high);
inline bool any_bool() { return any_between(0, 1) == 1; }
template <class T, size_t Count>
T any_of(const std::array<T, Count>& choices) {
  return choices[any_between(0, Count - 1)];
}
Shape any_shape(int min_rank, int max_rank, int64_t min_size, int64_t max_size);

// The same values: dense, or with the axes permuted, padded and misaligned. Gaps hold NaN in floats.
Tensor any_layout(const Tensor& values);
// The same indices as i32 or i64, in any layout, on the CPU or on `device`.
Tensor any_index_form(const Tensor& indices, Device device);

// `parts` + 1 boundaries from 0 to `total`. Some parts may be empty.
std::vector<int64_t> any_boundaries(int64_t total, int64_t parts);
std::vector<int64_t> sizes_between(const std::vector<int64_t>& boundaries);

// The first, the last and 256 seeded rows, in order: those that the reference checks of a large case.
Tensor sampled_rows(int64_t rows);

// Runs a property on `count` seeds, and names the seed in a failure.
void for_each_seed(int count, const std::function<void()>& property);

}  // namespace backreel::testing

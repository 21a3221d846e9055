#include "tests/support/inputs.h"

#include <backreel/blob.h>
#include <backreel/random.h>

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>

namespace backreel::testing {

Tensor floats(const std::vector<double>& values, const Shape& shape, Device device, DType dtype) {
  return tensor(values, shape, {.dtype = dtype, .device = device});
}

Tensor integers(const std::vector<int64_t>& values, Device device) {
  return tensor(values, {.device = device});
}

Tensor normal(const Shape& shape, Device device, DType dtype) {
  return randn(shape, {.dtype = dtype, .device = device});
}

Tensor any_bits(const Shape& shape, DType dtype) {
  Tensor result = empty(shape, {.dtype = dtype});
  const auto count = static_cast<int64_t>(result.numel() * element_size(dtype));
  from_blob(result.raw_data(), u8, {count}).copy_(randint(0, dtype == boolean ? 2 : 256, {count}));
  return result;
}

Tensor leaf(const Tensor& values) { return values.detach().set_requires_grad(); }

int64_t any_between(int64_t low, int64_t high) { return randint(low, high + 1, {}).item<int64_t>(); }

Shape any_shape(int min_rank, int max_rank, int64_t min_size, int64_t max_size) {
  const int64_t rank = any_between(min_rank, max_rank);
  return randint(min_size, max_size + 1, {rank}).to_vector<int64_t>();
}

Tensor any_layout(const Tensor& values) {
  if (any_between(0, 3) == 0) return values;
  const double gap = is_floating_point(values.dtype()) ? kNan : 1;
  const Options like{.dtype = values.dtype(), .device = values.device()};
  if (any_between(0, 2) == 0) {
    return full({values.numel() + 1}, gap, like)
        .slice(0, 1, values.numel() + 1)
        .reshape(values.shape())
        .copy_(values);
  }

  std::vector<int> stored_at(values.dim());
  std::iota(stored_at.begin(), stored_at.end(), 0);
  for (int axis = 1; axis < values.dim(); ++axis) std::swap(stored_at[axis], stored_at[any_between(0, axis)]);
  Shape padded = values.shape();
  for (int axis = 0; axis < values.dim(); ++axis) {
    padded[stored_at[axis]] = values.size(axis) + any_of(std::array{0, 0, 1, 8});
  }
  Tensor view = full(padded, gap, like).permute(stored_at);
  for (int axis = 0; axis < values.dim(); ++axis) {
    const int64_t start = any_bool() ? 0 : view.size(axis) - values.size(axis);
    view = view.slice(axis, start, start + values.size(axis));
  }
  return view.copy_(values);
}

Tensor any_index_form(const Tensor& indices, Device device) {
  const Tensor typed = indices.to(any_bool() ? i32 : i64);
  return any_layout(typed.to(any_bool() ? Device::cpu() : device));
}

std::vector<int64_t> any_boundaries(int64_t total, int64_t parts) {
  std::vector<int64_t> boundaries = randint(0, total + 1, {parts - 1}).to_vector<int64_t>();
  boundaries.insert(boundaries.end(), {0, total});
  std::ranges::sort(boundaries);
  return boundaries;
}

std::vector<int64_t> sizes_between(const std::vector<int64_t>& boundaries) {
  std::vector<int64_t> sizes;
  for (size_t i = 1; i < boundaries.size(); ++i) sizes.push_back(boundaries[i] - boundaries[i - 1]);
  return sizes;
}

Tensor sampled_rows(int64_t rows) { return tensor(any_boundaries(rows - 1, 257)); }

void for_each_seed(int count, const std::function<void()>& property) {
  for (int seed = 0; seed < count; ++seed) {
    CAPTURE(seed);
    manual_seed(seed);
    property();
  }
}

}  // namespace backreel::testing

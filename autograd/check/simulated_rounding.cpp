#include "autograd/check/simulated_rounding.h"

#include <cmath>
#include <numbers>
#include <span>

#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

// A 16-bit result is rounded once. One in f32 or f64 also has the errors of the arithmetic that made it.
int digits_of(DType dtype) {
  switch (dtype) {
    case bf16: return 8;
    case f16: return 11;
    case f32: return 21;
    default: return 48;
  }
}

// Veltkamp's splitting.
double with_digits(double value, int digits) {
  const double scaled = value * static_cast<double>((int64_t{1} << (53 - digits)) + 1);
  return scaled - (scaled - value);
}

std::span<double> doubles_in(const Storage& storage) {
  return {storage.buffer.data<double>(), storage.bytes / sizeof(double)};
}

}  // namespace

// The first grid is the dtype's own, so that it crosses the kinks that the real rounding does.
SimulatedRounding::SimulatedRounding(DType dtype, int sample)
    : dtype_(dtype), grid_scale_(std::exp2(std::fmod(sample * std::numbers::phi, 1))) {}

Tensor SimulatedRounding::perturbed(const Tensor& values) {
  if (!values.defined() || !is_floating_point(values.dtype())) return values;
  Tensor copy = copy_of(values, f64, Device::cpu());
  const Storage& storage = *TensorImpl::of(copy).storage;
  unrounded_.erase(&storage);
  for (double& value : doubles_in(storage)) value = rounded(value, wide_dtype(dtype_));
  return copy;
}

void SimulatedRounding::made(const std::shared_ptr<Storage>& storage) {
  unrounded_.erase(storage.get());  // Its address may be that of an earlier one.
  if (storage->device.is_cpu() && !storage->is_external) unrounded_.insert(storage.get());
}

void SimulatedRounding::asked_if_tracked(const Tensor& tensor) {
  const Storage& storage = *TensorImpl::of(tensor).storage;
  if (tensor.dtype() != f64 || unrounded_.erase(&storage) == 0) return;
  const int digits = digits_of(dtype_);
  for (double& value : doubles_in(storage)) {
    // A value that the dtype holds exactly, such as a copy of a perturbed input, would not be rounded.
    const bool is_held = std::abs(with_digits(value, digits) - value) <= 0x1p-20 * std::abs(value);
    value = rounded(value, is_held ? wide_dtype(dtype_) : dtype_);
  }
}

double SimulatedRounding::rounded(double value, DType dtype) const {
  // Constants such as 1 and 0.5 stay, since ops compare with them.
  if (with_digits(value, 4) == value) return value;
  const double result = with_digits(value * grid_scale_, digits_of(dtype)) / grid_scale_;
  return std::isfinite(result) ? result : value;
}

}  // namespace backreel::detail

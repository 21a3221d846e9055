#pragma once

#include <backreel/device.h>
#include <backreel/dtype.h>
#include <backreel/shape.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <type_traits>
#include <vector>

namespace backreel {

namespace detail {

struct TensorImpl;

// Unsigned types wider than a byte have no dtype, so their values travel as i64.
template <class T>
using Carrier = std::conditional_t<std::is_unsigned_v<T> && (sizeof(T) > 1), std::int64_t, T>;

}  // namespace detail

struct BackwardOptions {
  /// Keeps the records and what they saved, so that backward can run over them again.
  bool retain_tape = false;
};

/// A cheap, shared handle to a strided array. A default-constructed one means "none".
/// Negative dims count from the end, everywhere.
class Tensor {
 public:
  Tensor() = default;

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const;
  /// In elements.
  const Shape& strides() const;
  int dim() const;
  std::int64_t size(int dim) const;
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;

  // Differentiable copies. All but clone return this tensor where it already fits.

  Tensor to(Device device) const;
  Tensor to(DType dtype) const;
  Tensor contiguous() const;
  Tensor clone() const;

  // Differentiable views, which share this tensor's elements.

  /// One entry may be -1. Copies where the strides allow no view.
  Tensor reshape(const Shape& shape) const;
  Tensor transpose(int dim0, int dim1) const;
  Tensor permute(const std::vector<int>& dims) const;
  /// Negative bounds count from the end, and bounds past either end are clipped.
  Tensor slice(int dim, std::int64_t start, std::int64_t end) const;
  /// One position along `dim`, with that axis removed.
  Tensor select(int dim, std::int64_t index) const;
  /// Repeats axes of size 1 and adds leading axes. -1 keeps a size.
  Tensor expand(const Shape& shape) const;
  /// Removes every axis of size 1.
  Tensor squeeze() const;
  /// Removes `dim` if its size is 1.
  Tensor squeeze(int dim) const;
  Tensor unsqueeze(int dim) const;

  // Elements.

  /// Row-major, converted to T, from any device.
  template <class T>
  std::vector<T> to_vector() const;
  /// The only element, converted to T.
  template <class T>
  T item() const;
  /// The first element, on the tensor's device. T must match the dtype.
  /// Writes through this and raw_data escape the tape's check for changed tensors.
  template <class T>
  T* data() const;
  void* raw_data() const;

  // Gradients.

  bool requires_grad() const;
  /// False only for a tracked result of an op.
  bool is_leaf() const;
  Tensor& set_requires_grad(bool on = true);
  /// A leaf's gradient: undefined until a backward reaches it, then the sum over all passes.
  Tensor grad() const;
  void clear_grad();
  /// Lets a 16-bit leaf collect its gradient in f32.
  void set_grad_dtype(DType dtype);
  /// For a tensor of one element, such as a loss.
  void backward() const;
  void backward(const BackwardOptions& options) const;
  void backward(const Tensor& grad_output, const BackwardOptions& options = {}) const;
  /// The same elements, cut off from the tape.
  Tensor detach() const;

  // Writes in place. While recording they refuse tracked tensors: use NoGrad.

  Tensor& zero_();
  Tensor& fill_(double value);
  /// Broadcasts, converts and moves `source` as needed.
  Tensor& copy_(const Tensor& source);

 private:
  friend struct detail::TensorImpl;

  void read_all(void* host, DType dtype) const;
  void read_item(void* host, DType dtype) const;
  void* data_as(DType dtype) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

using Tensors = std::vector<Tensor>;
using Function = std::function<Tensor(const Tensors&)>;
using MultiFunction = std::function<Tensors(const Tensors&)>;

/// Prints dtype, shape, device and values. Of a large tensor only the ends of each axis are shown.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

template <class T>
std::vector<T> Tensor::to_vector() const {
  using Element = detail::Carrier<T>;
  const auto count = static_cast<std::size_t>(numel());
  if constexpr (std::is_same_v<Element, T> && !std::is_same_v<T, bool>) {
    std::vector<T> values(count);
    read_all(values.data(), dtype_of<T>());
    return values;
  } else {
    std::vector<std::int64_t> values(count);
    (std::is_same_v<T, bool> ? detach().to(boolean) : *this).read_all(values.data(), i64);
    return std::vector<T>(values.begin(), values.end());
  }
}

template <class T>
T Tensor::item() const {
  detail::Carrier<T> value{};
  read_item(&value, dtype_of<detail::Carrier<T>>());
  return static_cast<T>(value);
}

template <class T>
T* Tensor::data() const {
  return static_cast<T*>(data_as(dtype_of<T>()));
}

}  // namespace backreel

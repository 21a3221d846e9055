#pragma once

#if __cplusplus < 202002L
#error "backreel needs C++20: pass -std=c++20, to nvcc too"
#endif

#include <backreel/device.h>
#include <backreel/dtype.h>
#include <backreel/shape.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <limits>
#include <memory>
#include <type_traits>
#include <vector>

namespace backreel {

namespace detail {

struct TensorImpl;

template <class T>
concept Integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

// An element type of the host's. An unsigned one is named by the signed dtype of its size.
struct HostType {
  DType dtype;
  bool is_unsigned = false;

  template <class T>
  static constexpr HostType of() {
    if constexpr (Integer<T>) {
      return {dtype_of<std::make_signed_t<T>>(), std::is_unsigned_v<T>};
    } else {
      return {dtype_of<T>()};
    }
  }
};

}  // namespace detail

struct Options;

/// How a backward pass runs.
struct BackwardOptions {
  /// Keeps the records and what they saved, so that backward can run over them again.
  bool retain_tape = false;
};

/// A cheap, shared handle to a strided array. A default-constructed one means "none".
/// Wherever a call takes a dim, a negative one counts from the end.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  /// Points the handle elsewhere. `x.select(0, i) = y` and `x.grad() = g` would change nothing, so they do
  /// not compile: use copy_ and set_grad.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  /// False for "none", of which all else but detach and requires_grad throws.
  bool defined() const { return impl_ != nullptr; }
  /// The size of each axis.
  const Shape& shape() const;
  /// The step along each axis, in elements.
  const Shape& strides() const;
  /// The number of axes.
  int dim() const;
  /// The size of one axis.
  std::int64_t size(int dim) const;
  /// The number of elements.
  std::int64_t numel() const;
  /// The type of the elements.
  DType dtype() const;
  /// Where the elements are.
  Device device() const;
  /// The dtype and device, for making an untracked tensor like this one: `zeros({n}, x.options())`.
  Options options() const;
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;

  // Differentiable copies. All but clone return this tensor where it already fits.

  /// On another device.
  Tensor to(Device device) const;
  /// In another dtype. A cast to an integer ends the gradient. A float saturates, and an integer that does
  /// not fit is an error.
  Tensor to(DType dtype) const;
  /// In row-major order with no gaps.
  Tensor contiguous() const;
  /// With contiguous elements of its own.
  Tensor clone() const;

  // Differentiable views, which share this tensor's elements.

  /// The same elements in row-major order. One size may be -1. Copies where the strides allow no view.
  Tensor reshape(const Shape& shape) const;
  /// Swaps two axes.
  Tensor transpose(int dim0, int dim1) const;
  /// Axis i of the result is axis dims[i] of this tensor.
  Tensor permute(const std::vector<int>& dims) const;
  /// Positions [start, end) along `dim`. Negative bounds count from the end, and both are clipped to the
  /// axis.
  Tensor slice(int dim, std::int64_t start,
               std::int64_t end = std::numeric_limits<std::int64_t>::max()) const;
  /// One position along `dim`, with that axis removed.
  Tensor select(int dim, std::int64_t index) const;
  /// Repeats axes of size 1 and adds leading axes. -1 keeps a size.
  Tensor expand(const Shape& shape) const;
  /// Removes every axis of size 1.
  Tensor squeeze() const;
  /// Removes `dim` if its size is 1.
  Tensor squeeze(int dim) const;
  /// Adds an axis of size 1, which becomes axis `dim`.
  Tensor unsqueeze(int dim) const;

  // Elements.

  /// Row-major, converted to T, from any device. An integer type drops a fraction, and refuses a value
  /// outside its range, or NaN.
  template <class T>
  std::vector<T> to_vector() const;
  /// The only element, converted in the same way.
  template <class T>
  T item() const;
  /// The first element, on the tensor's device. T must match the dtype.
  /// Writes through this and raw_data escape the tape's check for changed tensors.
  template <class T>
  T* data() const;
  /// The same address, whatever the dtype.
  void* raw_data() const;

  // Gradients.

  /// Whether it is tracked: ops on it are recorded.
  bool requires_grad() const;
  /// False only for a tracked result of an op.
  bool is_leaf() const;
  /// Starts or stops tracking a float leaf.
  Tensor& set_requires_grad(bool on = true);
  /// A leaf's gradient: undefined until a backward reaches it, then the sum over all passes. Results keep
  /// none.
  Tensor grad() const;
  /// Replaces a leaf's gradient with an untracked copy of `grad`, which has the leaf's shape and device.
  void set_grad(const Tensor& grad);
  /// Drops a leaf's gradient, so that grad() is undefined.
  void clear_grad();
  /// Lets a 16-bit leaf collect its gradient in f32.
  void set_grad_dtype(DType dtype);
  /// Adds to the gradient of each leaf behind a tensor of one element, such as a loss.
  void backward() const;
  void backward(const BackwardOptions& options) const;
  /// The same for any shape, from the gradient of this tensor.
  void backward(const Tensor& grad_output, const BackwardOptions& options = {}) const;
  /// The same elements, cut off from the tape. "None" stays none, so the first cache of a stream needs no
  /// case.
  Tensor detach() const;

  // Writes in place. While recording they refuse tracked tensors: use NoGrad.

  /// Sets every element to 0.
  Tensor& zero_();
  /// Sets every element. An integer dtype refuses a value that it cannot hold exactly.
  Tensor& fill_(double value);
  /// Broadcasts, moves and converts `source` as needed, as `to` does.
  Tensor& copy_(const Tensor& source);

 private:
  friend struct detail::TensorImpl;

  void read_all(void* host, detail::HostType type) const;
  void read_item(void* host, detail::HostType type) const;
  void* data_as(DType dtype) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// Inputs, parameters or gradients, in order.
using Tensors = std::vector<Tensor>;
/// What the checks, `checkpoint` and `capture` take.
using Function = std::function<Tensor(const Tensors&)>;
/// The same, with several results.
using MultiFunction = std::function<Tensors(const Tensors&)>;

/// Prints dtype, shape, device and values. Of a large tensor only the ends of each axis are shown.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

template <class T>
std::vector<T> Tensor::to_vector() const {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<std::uint8_t> bytes = detach().to(boolean).to_vector<std::uint8_t>();
    return std::vector<bool>(bytes.begin(), bytes.end());
  } else {
    std::vector<T> values(static_cast<std::size_t>(numel()));
    read_all(values.data(), detail::HostType::of<T>());
    return values;
  }
}

template <class T>
T Tensor::item() const {
  T value{};
  read_item(&value, detail::HostType::of<T>());
  return value;
}

template <class T>
T* Tensor::data() const {
  return static_cast<T*>(data_as(dtype_of<T>()));
}

}  // namespace backreel

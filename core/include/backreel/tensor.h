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

// A host element type. An unsigned one is described by the signed dtype of its size.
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

/// A cheap, shared handle to a strided array. A default-constructed one is undefined, and means "none".
/// Wherever a call takes a dim, a negative one counts from the end. Copies and views are differentiable.
/// Writes in place are not, so they refuse tracked tensors except under NoGrad.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  /// Rebinds the handle. `x.select(0, i) = y` and `x.grad() = g` would change nothing, so they do not
  /// compile: use copy_() and set_grad().
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  /// False for "none", on which every other member but detach() and requires_grad() throws.
  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const;        ///< The size of each axis.
  const Shape& strides() const;      ///< The step along each axis, in elements.
  int dim() const;                   ///< The number of axes.
  std::int64_t size(int dim) const;  ///< The size of one axis.
  std::int64_t numel() const;        ///< The number of elements.
  DType dtype() const;               ///< The type of the elements.
  Device device() const;             ///< Where the elements are.
  /// The dtype and device, for making an untracked tensor like this one: `zeros({n}, x.options())`.
  Options options() const;
  /// Whether the elements lie in row-major order with no gaps.
  bool is_contiguous() const;

  // Copies.

  /// A copy on `device`, or this tensor if it is there already.
  Tensor to(Device device) const;
  /// A copy in `dtype`, or this tensor if it has that dtype. A cast to an integer dtype has no gradient,
  /// saturates floats, and refuses integers that do not fit.
  Tensor to(DType dtype) const;
  /// A contiguous copy, or this tensor if it is contiguous.
  Tensor contiguous() const;
  /// Always a new, contiguous copy.
  Tensor clone() const;

  // Views, which share this tensor's elements.

  /// A view with the same row-major order, or a copy where the strides allow none. One size may be -1.
  Tensor reshape(const Shape& shape) const;
  /// A view with two axes swapped.
  Tensor transpose(int dim0, int dim1) const;
  /// A view whose axis i is axis dims[i] of this tensor.
  Tensor permute(const std::vector<int>& dims) const;
  /// A view of [start, end) along `dim`. Negative bounds count from the end, and both are clamped.
  Tensor slice(int dim, std::int64_t start,
               std::int64_t end = std::numeric_limits<std::int64_t>::max()) const;
  /// A view of one position along `dim`, with that axis removed.
  Tensor select(int dim, std::int64_t index) const;
  /// A view that broadcasts axes of size 1 and adds leading axes. A size of -1 leaves its axis as it is.
  Tensor expand(const Shape& shape) const;
  /// A view without the axes of size 1.
  Tensor squeeze() const;
  /// A view without `dim`, if its size is 1.
  Tensor squeeze(int dim) const;
  /// A view with a new axis of size 1 at `dim`.
  Tensor unsqueeze(int dim) const;

  // Elements.

  /// The elements in row-major order, converted to T, from any device. An integer type truncates a fraction,
  /// and refuses NaN or a value outside its range.
  template <class T>
  std::vector<T> to_vector() const;
  /// The only element, converted as by to_vector().
  template <class T>
  T item() const;
  /// The address of the first element, on the tensor's device. T must match the dtype.
  /// Backward does not detect a write to a saved tensor through this or raw_data().
  template <class T>
  T* data() const;
  /// The address of the first element, whatever the dtype.
  void* raw_data() const;

  // Gradients.

  /// Whether it is tracked: ops on it are recorded.
  bool requires_grad() const;
  /// False only for a tracked result of an op.
  bool is_leaf() const;
  /// Starts or stops tracking a float leaf.
  Tensor& set_requires_grad(bool on = true);
  /// A leaf's gradient, accumulated over all passes. Undefined before the first, and for a non-leaf.
  Tensor grad() const;
  /// Replaces a leaf's gradient with an untracked copy of `grad`, which has the leaf's shape and device.
  void set_grad(const Tensor& grad);
  /// Drops a leaf's gradient, so that grad() is undefined.
  void clear_grad();
  /// Lets a 16-bit leaf accumulate its gradient in f32.
  void set_grad_dtype(DType dtype);
  /// @{ Backpropagates from a tensor of one element, such as a loss, and adds to each leaf's gradient.
  void backward() const;
  void backward(const BackwardOptions& options) const;
  /// @}
  /// Backpropagates from a tensor of any shape, given its gradient.
  void backward(const Tensor& grad_output, const BackwardOptions& options = {}) const;
  /// An untracked view. An undefined tensor stays undefined, so a first, empty cache needs no special case.
  Tensor detach() const;

  // Writes in place.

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
/// What gradcheck(), compare_with_cpu(), checkpoint() and capture() take.
using Function = std::function<Tensor(const Tensors&)>;
/// A #Function with several results.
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

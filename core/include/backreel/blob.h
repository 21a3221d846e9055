#pragma once

#include <backreel/tensor.h>

#include <functional>
#include <optional>

namespace backreel {

/// Describes the memory that `from_blob` is given.
struct BlobOptions {
  /// Where the memory is.
  Device device = Device::cpu();
  /// In elements, and none negative. The default is row-major with no gaps.
  std::optional<Shape> strides = {};
  /// Is given the pointer once, when the tensor's last view is gone and a GPU has finished the work queued
  /// until then. It must not throw. Without one, keep the memory for that long yourself.
  std::function<void(void*)> deleter = {};
};

/// An untracked tensor over your own memory, which is not copied. If this throws, the memory is still yours.
/// On a GPU, the tape's check for changed tensors sees only the writes through this tensor and its views.
Tensor from_blob(void* data, DType dtype, const Shape& shape, const BlobOptions& options = {});

namespace detail {
// The program is about to get a pointer to write through, so the tape must check CPU elements themselves.
void expose(const Tensor& tensor);
}  // namespace detail

/// The same, with the dtype of T.
template <class T>
Tensor from_blob(T* data, const Shape& shape, const BlobOptions& options = {}) {
  static_assert(!std::is_const_v<T>, "a Tensor can be written to; copy constant values with tensor()");
  return from_blob(data, dtype_of<T>(), shape, options);
}

}  // namespace backreel

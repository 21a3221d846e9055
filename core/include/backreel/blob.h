#pragma once

#include <backreel/tensor.h>

#include <functional>
#include <optional>

namespace backreel {

/// Describes the memory that `from_blob` is given.
struct BlobOptions {
  Device device = Device::cpu();  ///< Where the memory is.
  /// In elements, and none negative. The default is row-major with no gaps.
  std::optional<Shape> strides = {};
  /// Called once with the pointer, when the tensor's last view is gone and a GPU has finished the work queued
  /// until then. It must not throw. Without one, keep the memory alive for that long yourself.
  std::function<void(void*)> deleter = {};
};

/// An untracked tensor over your own memory, which is not copied. If this throws, the memory is still yours.
/// On a GPU, backward detects a write to a saved tensor only if it went through this tensor or its views.
Tensor from_blob(void* data, DType dtype, const Shape& shape, const BlobOptions& options = {});

/// For memory that other code may write to at any time. From now on an op that saves this tensor, or a view
/// of it, saves a copy. If it was saved before, backward throws once it has changed, on a GPU too.
void copy_on_save(const Tensor& tensor);

namespace detail {
// Marks CPU storage as writable from outside the library, so that the tape detects writes by hashing it.
void expose(const Tensor& tensor);
}  // namespace detail

/// `from_blob` with the dtype of T.
template <class T>
Tensor from_blob(T* data, const Shape& shape, const BlobOptions& options = {}) {
  static_assert(!std::is_const_v<T>, "a Tensor can be written to; copy constant values with tensor()");
  return from_blob(data, dtype_of<T>(), shape, options);
}

}  // namespace backreel

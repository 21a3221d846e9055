#pragma once

#include <backreel/tensor.h>

// Moving and filling elements. Nothing here is recorded or counted as a write, and no argument is checked.
namespace backreel::detail {

// Broadcasts, converts and crosses devices as needed. The two must not overlap. An integer that does not fit
// is an error, here and in all that converts below.
void copy_into(const Tensor& destination, const Tensor& source);
// The same on one device, for the result of integer arithmetic, which wraps around.
void wrap_into(const Tensor& destination, const Tensor& source);

// Always a new, dense tensor.
Tensor copy_of(const Tensor& source, DType dtype, Device device);
inline Tensor copy_of(const Tensor& source) { return copy_of(source, source.dtype(), source.device()); }

// The tensor itself where it already fits, else a copy. An undefined tensor stays undefined.
Tensor dense(const Tensor& tensor);
Tensor dense(const Tensor& tensor, DType dtype);
Tensor dense(const Tensor& tensor, DType dtype, Device device);

// The tensor must be dense.
void download(void* host, const Tensor& source);
void upload(const Tensor& destination, const void* host);

void fill(const Tensor& destination, double value);
Tensor filled(const Shape& shape, DType dtype, Device device, double value);

// Null for an undefined tensor, which is how kernels are told that an argument is absent.
inline void* data_or_null(const Tensor& tensor) { return tensor.defined() ? tensor.raw_data() : nullptr; }

inline size_t byte_count(const Tensor& tensor) {
  return static_cast<size_t>(tensor.numel()) * element_size(tensor.dtype());
}

}  // namespace backreel::detail

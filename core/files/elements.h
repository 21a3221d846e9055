#pragma once

#include <span>

#include "files/input_file.h"
#include "files/output_file.h"

// A tensor's elements, as both formats store them: in row-major order, with no gaps. Whatever the tensor's
// device and strides, they pass through a bounded amount of scratch memory.
namespace backreel::detail {

// NumPy's limit, which bounds what a header can make us hold.
inline constexpr size_t kMostStoredAxes = 64;

// How they differ from those in memory.
struct Encoding {
  bool is_big_endian = false;
  // If not 0, they are unsigned integers of this width, for a signed dtype that is at least as wide.
  size_t unsigned_bytes = 0;

  size_t width_for(DType dtype) const { return unsigned_bytes != 0 ? unsigned_bytes : element_size(dtype); }
};

// Throws if the count overflows. `what` names the tensor.
uint64_t stored_bytes(const FileChecks& check, std::string_view what, std::span<const int64_t> shape,
                      size_t element_bytes);
// Throws if a Tensor cannot have so many axes.
Shape loadable_shape(const FileChecks& check, std::string_view what, const std::vector<int64_t>& shape);

// Such a tensor needs no scratch memory.
inline bool is_dense_on_cpu(const Tensor& tensor) {
  return tensor.device().is_cpu() && tensor.is_contiguous();
}

void read_elements(const Input& file, uint64_t offset, const Tensor& destination, Encoding encoding = {});
void write_elements(OutputFile& file, const Tensor& source, bool big_endian = false);

}  // namespace backreel::detail

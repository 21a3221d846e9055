#pragma once

#include <functional>
#include <span>

#include "core/files/encoding.h"
#include "core/files/input_file.h"
#include "core/files/output_file.h"

// A tensor's elements, as both formats store them: in row-major order, with no gaps. Whatever the tensor's
// device and strides, they pass through a bounded amount of scratch memory.
namespace backreel::detail {

// NumPy's limit, which bounds what a header can make us hold.
inline constexpr size_t kMaxStoredAxes = 64;

// Throws if the count overflows. `what` names the tensor.
uint64_t stored_bytes(const FileChecks& check, std::string_view what, std::span<const int64_t> shape,
                      size_t element_bytes);
// Throws if a Tensor cannot have so many axes.
Shape loadable_shape(const FileChecks& check, std::string_view what, const std::vector<int64_t>& shape);

// Such a tensor needs no staging.
inline bool is_dense_on_cpu(const Tensor& tensor) {
  return tensor.device().is_cpu() && tensor.is_contiguous();
}
std::string_view bytes_of(const Tensor& host);  // It must be such a tensor.

// The view that keeps one element of each axis whose entry in `strides` is 0.
Tensor without_repeats(const Tensor& tensor, const Shape& strides);

// Takes a piece of a tensor, and a dense CPU staging buffer of the piece's shape.
using PieceVisitor = std::function<void(const Tensor& piece, const Tensor& staged)>;

// Visits each piece of `tensor` with the stored values that belong there, and does not write to it.
void read_pieces(const Input& file, uint64_t offset, const Tensor& tensor, Encoding encoding,
                 const PieceVisitor& visit);
// Converts them if the destination has another dtype.
void read_elements(const Input& file, uint64_t offset, const Tensor& destination, Encoding encoding);

// Visits the bytes that a file would hold, a piece at a time, each in a copy that no other thread can change.
void copy_bytes(const Tensor& source, const std::function<void(std::string_view)>& visit);
void write_elements(OutputFile& file, const Tensor& source, bool big_endian = false);

// For a CPU tensor that is about to be filled. It is only a hint.
void ask_for_huge_pages(const Tensor& tensor);

}  // namespace backreel::detail

#pragma once

#include "core/files/elements.h"

// An npy file is a magic string, a version, the header's length, the header (a Python dict), and the array.
namespace backreel::detail {

struct NpyHeader {
  StoredTensor stored;
  Encoding encoding;
  bool is_fortran_order = false;
  uint64_t offset = 0;
};

// Throws unless it is well formed and, where we have its dtype, the array is all there.
NpyHeader read_npy_header(const Input& file);
// The same, but also throws, with the remedy, unless a Tensor can hold the array.
NpyHeader read_loadable_npy_header(const Input& file);

std::string format_npy_header(const FileChecks& check, const Tensor& tensor, const NpyOptions& options);

}  // namespace backreel::detail

#pragma once

#include "core/files/input_file.h"

namespace backreel::detail {

struct NpyDictionary {
  std::string descr;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// Reads as much of Python's syntax as a plain array's header needs. It does not recurse.
NpyDictionary read_npy_dictionary(const Input& file, uint64_t offset, uint64_t bytes);

}  // namespace backreel::detail

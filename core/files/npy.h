#pragma once

#include "core/files/npy_header.h"

namespace backreel::detail {

// Throws, with the remedy, unless a Tensor can hold the array.
NpyHeader read_loadable_npy_header(const Input& file);
Tensor read_npy(const Input& file, Device device);

}  // namespace backreel::detail

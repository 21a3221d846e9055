#pragma once

#include "core/files/npy_header.h"

namespace backreel::detail {

Tensor read_npy(const Input& file, Device device);

}  // namespace backreel::detail

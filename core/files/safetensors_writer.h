#pragma once

#include "core/files/file_checks.h"

namespace backreel::detail {

// One file, whatever its name. It gets checksums if the metadata has the version that needs them.
void write_safetensors(const FileChecks& check, const TensorMap& tensors, const Metadata& metadata);

}  // namespace backreel::detail

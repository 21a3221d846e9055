#pragma once

#include <functional>

#include "core/files/safetensors_reader.h"

namespace backreel::detail {

// Names with this prefix are reserved for a checkpoint's own entries.
inline constexpr const char* kReservedPrefix = "backreel/";

bool fits(const StoredTensor& stored, const Tensor& tensor, bool converts_floats = false);

// Throws unless the file matches `wanted`, with one error that names each kind of difference.
void check_fit(const FileChecks& check, const SafetensorsReader& file, const TensorMap& wanted,
               const std::function<bool(const std::string& name)>& may_be_extra,
               bool converts_floats = false);

// After `check_fit`. Whatever is wrong with the file's values is refused before the first write.
void load_in_place(const FileChecks& check, const SafetensorsReader& file, const TensorMap& destinations);

}  // namespace backreel::detail

#pragma once

#include "files/input_file.h"

namespace backreel::detail {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Whether it starts with a length that is allowed, and then a JSON object.
bool starts_like_safetensors(const InputFile& file);

// For a file that is not what was asked for: if it is something that gets given by mistake, throws with the
// remedy.
void refuse_known_format(const InputFile& file);

}  // namespace backreel::detail

#pragma once

#include "core/files/input_file.h"

namespace backreel::detail {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";
inline constexpr const char* kTorchAdvice =
    "it is a pickle from torch.save, which could run code. In Python, torch.load it and save it with "
    "safetensors.torch.save_file";

bool starts_like_zip(const Input& file);
// Whether it starts with a length that is allowed, and then a JSON object.
bool starts_like_safetensors(const Input& file);

// For a file in the wrong format: throws with the remedy if it is a common mistake, such as a pickle.
void refuse_known_format(const Input& file);

}  // namespace backreel::detail

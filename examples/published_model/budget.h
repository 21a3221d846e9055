#pragma once

#include "recipe.h"

// Estimates of memory and disk, made before any weight is read. Linux grants more memory than it has, and
// then kills the process without a word.
namespace published {

// For a prompt of `prompt` tokens, and a cache of `capacity`.
double bytes_to_generate(const Config& config, double weights, br::DType dtype, std::int64_t prompt,
                         std::int64_t capacity);

// Of the host's memory, to train and then to save.
double bytes_to_finetune(const Config& config, double weights, const Recipe& recipe, br::Device device,
                         bool recompute);

double bytes_of_checkpoint(const Config& config, double weights, const Recipe& recipe);

bool fits_in_memory(double bytes);
// Throws, with both figures and the advice, unless it fits.
void require_memory(double bytes, const std::string& advice);

// Such as "1.5 GB".
std::string gigabytes(double bytes);

}  // namespace published

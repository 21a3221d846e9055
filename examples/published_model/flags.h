#pragma once

#include <optional>
#include <string>

#include "decoder.h"

namespace published {

struct ModelFlags {
  std::string model;  // Its folder.
  std::string device = "auto";
};

struct CommonFlags : ModelFlags {
  std::optional<br::DType> dtype;
  std::uint64_t seed = 0;
};

struct GenerateFlags : CommonFlags {
  std::string prompt, prompt_file;  // One of them is given.
  std::int32_t tokens = 200;
  Sampling sampling;
};

struct FinetuneFlags : CommonFlags {
  std::string text, out;
  std::optional<std::int32_t> steps, length;
  std::int32_t batch = 4, lora_rank = 0;
  std::optional<double> lr;
  bool recompute = false;
  std::int32_t save_every = 60;  // Seconds.
};

struct NeighboursFlags : ModelFlags {
  std::vector<std::string> words;
  std::int32_t k = 10;
};

// Each gives nothing if it has only printed the help. It throws, with the reason, on a bad flag.
std::optional<GenerateFlags> parse_generate_flags(int argc, const char* const* argv);
std::optional<FinetuneFlags> parse_finetune_flags(int argc, const char* const* argv);
std::optional<NeighboursFlags> parse_neighbours_flags(int argc, const char* const* argv);

}  // namespace published

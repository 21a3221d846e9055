#pragma once

#include "bench/harness/benchmark.h"

namespace bench {

// Which cases a user asks for. Empty lists stand for the defaults.
struct Selection {
  const Benchmark* benchmark = nullptr;  // Null for all.
  Names workloads = {};
  std::vector<Sizes> shapes = {};
  std::int64_t random_shapes = 0;
  Names variants = {};
  std::vector<br::DType> dtypes = {};
  Names switches = {};
  Names configs = {};        // Folders of published models.
  Sizes tokens = {1, 1024};  // The batch and the length, for those.
  Names tables = {};         // Safetensors files.
};

// Throws std::invalid_argument if one of them cannot be run.
std::vector<Case> select_cases(const Selection& selection, br::Device device, std::uint64_t seed);

}  // namespace bench

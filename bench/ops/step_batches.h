#pragma once

#include "bench/harness/benchmark.h"

namespace bench {

// Bytes, and the next byte of each. Both are i32 [batch, length].
struct Batch {
  br::Tensor inputs, targets;
};

// Batches of a synthetic text, enough that a model which cycles through them does not memorise one.
std::vector<Batch> draw_batches(std::int64_t batch, std::int64_t length, br::Device device);

}  // namespace bench

#pragma once

#include "bench/harness/benchmark.h"

namespace bench {

// Bytes and the bytes after them, both i32 [batch, length].
struct Batch {
  br::Tensor inputs, targets;
};

// Enough batches of a made-up text that a model which takes them in turn cannot settle on one.
std::vector<Batch> draw_batches(std::int64_t batch, std::int64_t length, br::Device device);

}  // namespace bench

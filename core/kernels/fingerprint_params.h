#pragma once

#include <cstdint>

#include "core/kernels/fault.h"

namespace backreel::detail {

// Hashes a buffer in pieces, so that another can be compared with it after it is freed. The CPU and the GPU
// use different hash functions.
struct FingerprintParams {
  static constexpr int64_t kPieceBytes = 4096;
  static constexpr uintptr_t kAlignment = 16;

  const void* data;
  int64_t bytes;  // Even.
  uint64_t* hashes;
  bool compares;  // Compare with `hashes` instead of writing them.
  FaultSink differs;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

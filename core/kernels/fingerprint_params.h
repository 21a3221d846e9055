#pragma once

#include <cstdint>

#include "core/kernels/fault.h"

namespace backreel::detail {

// Hashes each piece of some memory, to notice later that other memory differs without keeping the first. Each
// backend has a hash of its own.
struct FingerprintParams {
  static constexpr int64_t kPieceBytes = 4096;
  static constexpr uintptr_t kAlignment = 16;

  const void* data;
  int64_t bytes;  // Even.
  uint64_t* hashes;
  bool compares;  // With `hashes`, and does not write them.
  FaultSink differs;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

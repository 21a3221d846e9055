#pragma once

#include <array>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail {

using PhiloxBlock = std::array<uint32_t, 4>;

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits as a pure function of a key and
// a counter, so any thread of any device can compute any part of the stream.
BACKREEL_HOST_DEVICE PhiloxBlock philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto high = [](uint64_t word) { return static_cast<uint32_t>(word >> 32U); };
  PhiloxBlock block{low(counter_low), high(counter_low), low(counter_high), high(counter_high)};
  uint32_t key0 = low(key);
  uint32_t key1 = high(key);
  for (int round = 0; round < 10; ++round) {
    const uint64_t product0 = uint64_t{0xD2511F53} * block[0];
    const uint64_t product1 = uint64_t{0xCD9E8D57} * block[2];
    block = {high(product1) ^ block[1] ^ key0, low(product1), high(product0) ^ block[3] ^ key1,
             low(product0)};
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return block;
}

}  // namespace backreel::detail

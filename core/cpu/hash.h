#pragma once

#include <cstddef>
#include <cstdint>

namespace backreel::detail {

// XXH3's 64-bit hash, which is the same on every machine.
uint64_t xxh3(const void* bytes, size_t count);
// The same, twice as fast. It needs AVX2.
uint64_t xxh3_avx2(const void* bytes, size_t count);

}  // namespace backreel::detail

#include "core/cpu/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/cpu/vector_level.h"

static_assert(XXH_VERSION_NUMBER >= 800, "before xxHash 0.8, XXH3 gave other hashes");

namespace backreel::detail {

uint64_t xxh3(const void* bytes, size_t count) {
#ifdef __x86_64__
  if (cpu::vector_level() != cpu::VectorLevel::portable) return xxh3_avx2(bytes, count);
#endif
  return XXH3_64bits(bytes, count);
}

}  // namespace backreel::detail

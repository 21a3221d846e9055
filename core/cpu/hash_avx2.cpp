// xxHash picks its instructions by the compiler's flags, so this file has -mavx2. It must hold no inline
// function that another file has too.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/cpu/hash.h"

uint64_t backreel::detail::xxh3_avx2(const void* bytes, size_t count) { return XXH3_64bits(bytes, count); }

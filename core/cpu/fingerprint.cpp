#include <algorithm>

#include "core/cpu/hash.h"
#include "core/cpu/parallel.h"
#include "core/kernels/fingerprint_params.h"

namespace backreel::detail {

void FingerprintParams::run(Cpu /*cpu*/) const {
  cpu::parallel_for_each(divide_up(bytes, kPieceBytes), kPieceBytes / 8, [this](int64_t piece) {
    const int64_t start = piece * kPieceBytes;
    const uint64_t hash = xxh3(static_cast<const char*>(data) + start, std::min(kPieceBytes, bytes - start));
    if (!compares) hashes[piece] = hash;
    if (hashes[piece] != hash) differs.raise(0);
  });
}

}  // namespace backreel::detail

#include <functional>
#include <string_view>

#include "cpu/parallel.h"
#include "fingerprint_kernel.h"

namespace backreel::detail {

void FingerprintKernel::run(Cpu /*cpu*/) const {
  const std::string_view all(static_cast<const char*>(data), bytes);
  cpu::parallel_for_each(divide_up(bytes, kPieceBytes), kPieceBytes / 4, [&](int64_t piece) {
    finish(piece, std::hash<std::string_view>{}(all.substr(piece * kPieceBytes, kPieceBytes)));
  });
}

}  // namespace backreel::detail

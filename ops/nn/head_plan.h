#pragma once

#include <backreel/dtype.h>

#include <algorithm>
#include <cstdint>

#include "core/kernels/host_device.h"
#include "ops/common/kernel_override.h"

namespace backreel::detail {

// The shape of the logits that linear_cross_entropy holds at one time.
struct HeadPlan {
  int64_t chunk_rows;
  int64_t padded_classes;

  static HeadPlan of(int64_t rows, int64_t classes, DType dtype, bool is_on_gpu,
                     const KernelOverride& forced) {
    constexpr int64_t kTile = 128;
    const auto element_bytes = static_cast<int64_t>(element_size(dtype));

    // Tensor cores are fast only on rows that are whole multiples of 16 bytes. Padding the weight once a call
    // costs far less than realigning the logits for each of their three GEMMs.
    const bool wants_alignment = (is_on_gpu && element_bytes == 2) || forced.choice == KernelChoice::tuned;
    const int64_t padded =
        wants_alignment && classes * element_bytes % 16 != 0 ? round_up(classes, kTile) : classes;
    if (forced.split.value_or(false)) return {3, padded};

    // Each chunk reads the weight twice, and reads and writes its gradient. The more arithmetic a device does
    // in the time of a byte, the more rows it takes to hide that.
    const int64_t min_rows = is_on_gpu ? 1024 : 128;
    constexpr int64_t kSmallBytes = int64_t{16} << 20;
    const int64_t max_rows = std::max(std::clamp(divide_up(rows, 4), min_rows, 4 * min_rows),
                                      kSmallBytes / std::max<int64_t>(padded * element_bytes, 1));
    const int64_t chunks = std::max<int64_t>(divide_up(rows, max_rows), 1);
    return {std::min(rows, round_up(divide_up(rows, chunks), kTile)), padded};
  }
};

}  // namespace backreel::detail

#pragma once

#include <algorithm>
#include <limits>

#include "ops/common/kernel_override.h"
#include "ops/topk/indexer_params.h"

namespace backreel::detail::gpu {

// The two kernels round differently, so every chunk of a call must get the same answer. The ops never pass
// 2^31 rows at once.
inline bool takes_hopper_indexer(const IndexerParams& params, int compute_capability, KernelChoice choice) {
  return compute_capability == 90 && choice != KernelChoice::plain && choice != KernelChoice::portable &&
         element_size(params.dtype) == 2 && (params.heads == 32 || params.heads == 64) &&
         params.width % 8 == 0 && params.width <= 128 &&
         std::max({params.batch, params.queries, params.keys}) <= std::numeric_limits<int32_t>::max();
}

void launch_plain_indexer(Gpu device, const IndexerParams& params);
void launch_hopper_indexer(Gpu device, const IndexerParams& params);

}  // namespace backreel::detail::gpu

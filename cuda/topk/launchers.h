#pragma once

#include "cuda/topk/long_rows_plan.h"

namespace backreel::detail::gpu::topk {

void launch_plain_topk(Gpu device, const TopKParams& params, int parts);
void launch_short_rows_topk(Gpu device, const TopKParams& params);
void launch_long_rows_topk(Gpu device, const TopKParams& params, const LongRowsPlan& plan);

}  // namespace backreel::detail::gpu::topk

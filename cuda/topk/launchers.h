#pragma once

#include "long_rows_plan.h"

namespace backreel::detail::gpu::selection {

void launch_plain_topk(Gpu device, const TopKKernel& kernel, int pieces);
void launch_short_rows_topk(Gpu device, const TopKKernel& kernel);
void launch_long_rows_topk(Gpu device, const TopKKernel& kernel, const LongRowsPlan& plan);

}  // namespace backreel::detail::gpu::selection

#pragma once

#include "job.h"
#include "nearest_kernel.h"

namespace backreel::detail::gpu::search {

void launch_plain_nearest(Gpu device, const NearestKernel& kernel);
void launch_tiled_nearest(Gpu device, const NearestKernel& kernel);

// A filtered search is these in turn, with one of the two filters.
void launch_survey(Gpu device, const NearestKernel& kernel, const FilterJob& job);
void launch_pack(Gpu device, const NearestKernel& kernel, const FilterJob& job);
void launch_portable_filter(Gpu device, const FilterJob& job);
void launch_hopper_filter(Gpu device, const FilterJob& job);
void launch_settle(Gpu device, const NearestKernel& kernel, const FilterJob& job);
void launch_leftover_search(Gpu device, const NearestKernel& kernel, const Leftovers& leftovers);

}  // namespace backreel::detail::gpu::search

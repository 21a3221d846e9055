#pragma once

#include "cuda/nearest/filter_params.h"
#include "ops/nearest/nearest_params.h"

namespace backreel::detail::gpu::search {

void launch_plain_nearest(Gpu device, const NearestParams& params);
void launch_tiled_nearest(Gpu device, const NearestParams& params);

// A filtered search is these in turn, with one of the two filters.
void launch_survey(Gpu device, const NearestParams& params, const FilterJob& job);
void launch_pack(Gpu device, const NearestParams& params, const FilterJob& job);
void launch_portable_filter(Gpu device, const FilterJob& job);
void launch_hopper_filter(Gpu device, const FilterJob& job);
void launch_settle(Gpu device, const NearestParams& params, const FilterJob& job);
void launch_leftover_search(Gpu device, const NearestParams& params, const Leftovers& leftovers);

}  // namespace backreel::detail::gpu::search

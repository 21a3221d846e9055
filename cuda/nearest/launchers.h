#pragma once

#include "cuda/nearest/filter_params.h"
#include "ops/nearest/nearest_params.h"

namespace backreel::detail::gpu::nearest {

void launch_plain_nearest(Gpu device, const NearestParams& params);
void launch_tiled_nearest(Gpu device, const NearestParams& params, const Fallback& fallback = {});

// A filtered search runs these in turn, with one of the two filters, then the tiled kernel as its fallback.
void launch_preprocess(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_pack(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_portable_filter(Gpu device, const FilterParams& filter);
void launch_hopper_filter(Gpu device, const FilterParams& filter);
void launch_refine(Gpu device, const NearestParams& params, const FilterParams& filter);

}  // namespace backreel::detail::gpu::nearest

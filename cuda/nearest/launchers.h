#pragma once

#include "cuda/nearest/filter_params.h"
#include "ops/nearest/nearest_params.h"

namespace backreel::detail::gpu::nearest {

// The direct kernels.
void launch_plain_nearest(Gpu device, const NearestParams& params);
void launch_tiled_nearest(Gpu device, const NearestParams& params);

// What a pass of the filter keeps of its scores.
enum class FilterPass {
  nearest,  // The candidates for one neighbour, under a threshold that falls as it goes.
  minima,   // Of the sample's groups.
  hits,     // The candidates under a fixed threshold.
};
using LaunchFilter = void(Gpu device, const FilterParams& filter, FilterPass pass);
LaunchFilter launch_portable_filter, launch_hopper_filter;

// The other steps of a filtered search. dispatch.cpp has their order.
void launch_preprocess(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_pack(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_thresholds(Gpu device, const FilterParams& filter);
void launch_refine_nearest(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_refine_several(Gpu device, const NearestParams& params, const FilterParams& filter);
void launch_fallback(Gpu device, const NearestParams& params, const FilterParams& filter);

}  // namespace backreel::detail::gpu::nearest

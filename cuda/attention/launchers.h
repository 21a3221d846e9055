#pragma once

#include "cuda/attention/backward_workspace.h"
#include "cuda/attention/plan.h"

// The templates are instantiated in files of their own, which compile in parallel.
namespace backreel::detail::gpu {

void launch_plain_attention(Gpu device, const AttentionParams& params, const ForwardSchedule& schedule);
void launch_plain_attention_backward(Gpu device, const AttentionBackwardParams& params,
                                     const TileSlots& key_tiles);

template <class T>
void launch_portable_attention(Gpu device, const AttentionParams& params, const ForwardPlan& plan);
template <class T>
void launch_portable_attention_backward(Gpu device, const AttentionBackwardParams& params,
                                        const BackwardPlan& plan, const BackwardWorkspace& workspace);

template <class T>
void launch_hopper_attention(Gpu device, const AttentionParams& params, const ForwardPlan& plan);
template <class T>
void launch_hopper_attention_backward(Gpu device, const AttentionBackwardParams& params,
                                      const BackwardPlan& plan, const BackwardWorkspace& workspace);

void launch_prepare_backward(Gpu device, const AttentionBackwardParams& params,
                             const BackwardWorkspace& workspace);
void launch_merge_splits(Gpu device, const AttentionParams& params, const ForwardSchedule& schedule);

}  // namespace backreel::detail::gpu

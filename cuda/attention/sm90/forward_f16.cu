#include "cuda/attention/sm90/forward.cuh"

template void backreel::detail::gpu::launch_hopper_attention<backreel::Half>(Gpu, const AttentionParams&,
                                                                             const ForwardPlan&);

#include "cuda/attention/sm90/forward.cuh"

template void backreel::detail::gpu::launch_hopper_attention<backreel::BFloat16>(Gpu, const AttentionParams&,
                                                                                 const ForwardPlan&);

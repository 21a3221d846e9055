#include "cuda/attention/sm90/backward.cuh"

template void backreel::detail::gpu::launch_hopper_attention_backward<backreel::BFloat16>(
    Gpu, const AttentionBackwardParams&, const BackwardPlan&, const BackwardWorkspace&);

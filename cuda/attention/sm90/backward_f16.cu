#include "cuda/attention/sm90/backward.cuh"

template void backreel::detail::gpu::launch_hopper_attention_backward<backreel::Half>(
    Gpu, const AttentionBackwardParams&, const BackwardPlan&, const BackwardWorkspace&);

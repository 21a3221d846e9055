#include "cuda/attention/sm80/backward.cuh"

template void backreel::detail::gpu::launch_portable_attention_backward<backreel::Half>(
    Gpu, const AttentionBackwardParams&, const BackwardPlan&, const BackwardWorkspace&);

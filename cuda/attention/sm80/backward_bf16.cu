#include "cuda/attention/sm80/backward.cuh"

template void backreel::detail::gpu::launch_portable_attention_backward<backreel::BFloat16>(
    Gpu, const AttentionBackwardParams&, const BackwardPlan&, const BackwardWorkspace&);

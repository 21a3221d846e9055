#include "cuda/attention/sm80/forward.cuh"

template void backreel::detail::gpu::launch_portable_attention<backreel::Half>(Gpu, const AttentionParams&,
                                                                               const ForwardPlan&);

#include "cuda/moe/sm90/gemms.cuh"

template struct backreel::detail::gpu::HopperMoe<backreel::BFloat16>;

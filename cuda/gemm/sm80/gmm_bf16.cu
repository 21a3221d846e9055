#include "cuda/gemm/sm80/gmm.cuh"

template void backreel::detail::gpu::launch_portable_gmm<backreel::BFloat16, true>(Gpu, const GmmParams&);

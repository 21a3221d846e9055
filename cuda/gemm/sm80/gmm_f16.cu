#include "cuda/gemm/sm80/gmm.cuh"

template void backreel::detail::gpu::launch_portable_gmm<backreel::Half, true>(Gpu, const GmmParams&);

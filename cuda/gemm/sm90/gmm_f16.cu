#include "cuda/gemm/sm90/gmm.cuh"

template void backreel::detail::gpu::launch_hopper_gmm<backreel::Half, true>(Gpu, const GmmLaunch&);
template void backreel::detail::gpu::launch_hopper_gmm<backreel::Half, false>(Gpu, const GmmLaunch&);

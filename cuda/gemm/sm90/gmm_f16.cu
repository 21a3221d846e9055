#include "cuda/gemm/sm90/gmm.cuh"

template void backreel::detail::gpu::launch_hopper_gmm<backreel::Half, true, false>(Gpu, const GmmLaunch&);
template void backreel::detail::gpu::launch_hopper_gmm<backreel::Half, false, false>(Gpu, const GmmLaunch&);

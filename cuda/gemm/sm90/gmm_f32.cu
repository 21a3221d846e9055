#include "cuda/gemm/sm90/gmm.cuh"

template void backreel::detail::gpu::launch_hopper_gmm<float, true, true>(Gpu, const GmmLaunch&);
template void backreel::detail::gpu::launch_hopper_gmm<float, false, true>(Gpu, const GmmLaunch&);

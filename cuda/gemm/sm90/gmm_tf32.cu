#include "cuda/gemm/sm90/gmm.cuh"

template void backreel::detail::gpu::launch_hopper_gmm<float, true, false>(Gpu, const GmmLaunch&);
template void backreel::detail::gpu::launch_hopper_gmm<float, false, false>(Gpu, const GmmLaunch&);

#include "cuda/gemm/sm90/gmm.cuh"

template void backreel::detail::gpu::launch_hopper_gmm<backreel::BFloat16, true, false>(Gpu,
                                                                                        const GmmLaunch&);

#include "cuda/gemm/sm80/gmm.cuh"

template void backreel::detail::gpu::launch_portable_gmm<float, false>(Gpu, const GmmParams&);

backreel_module(backreel_cuda
  cublas.cpp gpu_runtime.cpp status.cpp upload_ring.cpp
  gmm.cu gmm_mma.cu nearest.cu token_shift.cu topk.cu
  binary.cu cast.cu creation.cu gather.cu optimizers.cu reduce.cu routing.cu rows.cu sort.cu unary.cu)
target_link_libraries(backreel_cuda PRIVATE backreel_kernel_contracts CUDA::cudart_static CUDA::cublas)
set_target_properties(backreel_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
# The contracts use std::array and std::min. As on the CPU, a multiply and an add fuse only where the code
# says fma.
target_compile_options(backreel_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --fmad=false -Xfatbin=-compress-all>)

target_link_libraries(backreel PRIVATE CUDA::cudart_static CUDA::cublas)

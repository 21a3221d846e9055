function(backreel_cuda_module target)
  backreel_module(${target} ${ARGN})
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE backreel_kernel_contracts CUDA::cudart_static CUDA::cublas CUDA::cublasLt)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  # The contracts use std::array and std::min. As on the CPU, a multiply and an add fuse only where the code
  # says fma.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --fmad=false -Xfatbin=-compress-all>)
endfunction()

backreel_cuda_module(backreel_cuda
  cublas.cpp driver.cpp gpu_code.cu gpu_runtime.cpp graph.cpp grid.cpp status.cpp upload_ring.cpp hopper/tensor_map.cpp
  gmm/dispatch.cpp gmm/hopper_job.cpp gmm/plain.cu gmm/portable.cu token_shift.cu
  nearest/dispatch.cpp nearest/pack.cu nearest/plain.cu nearest/portable_filter.cu nearest/settle.cu
  nearest/survey.cu nearest/tiled.cu
  topk/dispatch.cpp topk/long_rows.cu topk/plain.cu topk/short_rows.cu
  binary.cu cast.cu creation.cu clipping.cu cumsum.cu fingerprint.cu gather.cu optimizers.cu reduce.cu routing.cu
  rows/rows.cu scatter.cu sort.cu unary.cu)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(gpu_code.cu PROPERTIES COMPILE_DEFINITIONS BACKREEL_ARCHITECTURES="${architectures}")
if(BACKREEL_UNOPTIMIZED_KERNELS AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(backreel_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max>)
endif()

# wgmma exists on sm_90a alone, so these kernels have one target whatever the others have.
backreel_cuda_module(backreel_hopper gmm/hopper.cu nearest/hopper_filter.cu)
set_target_properties(backreel_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
# They have few registers to spare, and a spill would cost speed that no test sees.
target_compile_options(backreel_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills)

target_link_libraries(backreel PRIVATE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)

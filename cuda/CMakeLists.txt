function(backreel_cuda_module target)
  backreel_module(${target} ${ARGN})
  target_link_libraries(${target} PRIVATE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  # The params use std::array and std::min. As on the CPU, a multiply and an add fuse only where the code
  # says fma.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --fmad=false -Xfatbin=-compress-all>)
endfunction()

backreel_glob(sources */*.cu */sm80/*.cu */*.cpp */*/*.cpp)
backreel_cuda_module(backreel_cuda ${sources})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(runtime/gpu_code.cu PROPERTIES COMPILE_DEFINITIONS BACKREEL_ARCHITECTURES="${architectures}")
if(BACKREEL_UNOPTIMIZED_KERNELS AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(backreel_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Ofast-compile=max>)
endif()

# wgmma exists on sm_90a alone, so these kernels have one target whatever the others have.
backreel_glob(sources */sm90/*.cu)
backreel_cuda_module(backreel_hopper ${sources})
set_target_properties(backreel_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
# They have few registers to spare, and a spill would cost speed that no test sees.
target_compile_options(backreel_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills)

target_link_libraries(backreel PRIVATE CUDA::cudart_static CUDA::cublas CUDA::cublasLt)

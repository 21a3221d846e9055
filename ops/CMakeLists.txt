add_library(backreel_kernel_contracts INTERFACE)
target_include_directories(backreel_kernel_contracts INTERFACE kernels)
target_link_libraries(backreel_kernel_contracts INTERFACE backreel_core_headers)

backreel_module(backreel_ops
  gmm.cpp nearest.cpp token_mix.cpp token_shift.cpp topk.cpp
  arithmetic.cpp cat.cpp clipping.cpp cumsum.cpp extremes.cpp index_argument.cpp indexing.cpp logic.cpp losses.cpp matmul.cpp
  optimizers.cpp parameters.cpp picking.cpp rms_norm.cpp routing.cpp softmax.cpp sums.cpp
  load_in_place.cpp tied_parameters.cpp training_state.cpp unary.cpp views.cpp)
target_include_directories(backreel_ops PRIVATE include)
target_link_libraries(backreel_ops PRIVATE backreel_autograd_headers backreel_kernel_contracts)
backreel_keep_small(tied_parameters.cpp training_state.cpp)
backreel_public_headers(backreel)

backreel_module(backreel_cpu_kernels
  cpu/clipping.cpp cpu/cumsum.cpp cpu/elementwise.cpp cpu/gather.cpp cpu/nearest.cpp cpu/nearest/plan.cpp cpu/optimizers.cpp
  cpu/products.cpp cpu/products/plan.cpp cpu/reduce.cpp cpu/routing.cpp cpu/rows.cpp
  cpu/scatter_add.cpp cpu/token_shift.cpp cpu/topk.cpp cpu/topk/radix.cpp)
target_link_libraries(backreel_cpu_kernels PRIVATE backreel_kernel_contracts OpenMP::OpenMP_CXX)

# These are compiled once for each vector level. See core/cpu/simd/level.h.
set(vector_levels portable)
if(BACKREEL_IS_X86_64)
  list(APPEND vector_levels avx2 avx512)
endif()
foreach(level ${vector_levels})
  string(TOUPPER ${level} level_in_capitals)
  backreel_module(backreel_${level}_kernels
    cpu/nearest/search.cpp cpu/products/multiply.cpp cpu/topk/filter.cpp)
  target_link_libraries(backreel_${level}_kernels PRIVATE backreel_kernel_contracts)
  target_compile_definitions(backreel_${level}_kernels PRIVATE BACKREEL_FOR_${level_in_capitals})
endforeach()

add_subdirectory(reference)

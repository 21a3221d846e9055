add_library(backreel_kernel_contracts INTERFACE)
target_include_directories(backreel_kernel_contracts INTERFACE kernels)
target_link_libraries(backreel_kernel_contracts INTERFACE backreel_core_headers)

backreel_module(backreel_ops
  gmm.cpp nearest.cpp token_mix.cpp token_shift.cpp topk.cpp
  arithmetic.cpp cat.cpp extremes.cpp index_argument.cpp indexing.cpp logic.cpp losses.cpp matmul.cpp
  optimizers.cpp parameters.cpp picking.cpp rms_norm.cpp routing.cpp softmax.cpp sums.cpp
  training_state.cpp unary.cpp views.cpp)
target_include_directories(backreel_ops PRIVATE include)
target_link_libraries(backreel_ops PRIVATE backreel_autograd_headers backreel_kernel_contracts)
backreel_public_headers(backreel)

backreel_module(backreel_cpu_kernels
  cpu/elementwise.cpp cpu/gather.cpp cpu/nearest.cpp cpu/optimizers.cpp cpu/products.cpp cpu/reduce.cpp
  cpu/routing.cpp cpu/rows.cpp cpu/token_shift.cpp cpu/topk.cpp)
target_link_libraries(backreel_cpu_kernels PRIVATE backreel_kernel_contracts OpenMP::OpenMP_CXX)
backreel_use_eigen(backreel_cpu_kernels backreel_kernel_eigen)

add_subdirectory(reference)

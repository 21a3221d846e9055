if(BACKREEL_WITH_CUDA)
  set(backends with_cuda)
else()
  set(backends cpu_only)
endif()

add_library(backreel_core_headers INTERFACE)
target_include_directories(backreel_core_headers INTERFACE include . kernels backends/${backends})

backreel_module(backreel_core
  allocator.cpp apply.cpp capture.cpp checks.cpp copy.cpp creation.cpp device.cpp dtype.cpp fault.cpp layout.cpp
  memory.cpp message.cpp print.cpp random.cpp runtime.cpp shape.cpp tensor.cpp
  profiler/log.cpp profiler/profiler.cpp profiler/span.cpp
  cpu/kernels.cpp cpu/parallel.cpp cpu/runtime.cpp)
target_link_libraries(backreel_core PRIVATE backreel_core_headers OpenMP::OpenMP_CXX)
backreel_public_headers(backreel)

if(BACKREEL_WITH_CUDA)
  backreel_program(time_ops gpu_timer.cpp time_ops.cpp)
  target_link_libraries(time_ops PRIVATE CLI11::CLI11 CUDA::cudart_static)
endif()

# NVTX looks for its tool once in a process, so this test is a program of its own. It needs no GPU.
if(NOT BACKREEL_WITH_CUDA)
  return()
endif()

add_library(nvtx_tool MODULE nvtx_tool.cpp)
backreel_strict(nvtx_tool)
target_link_libraries(nvtx_tool PRIVATE CUDA::toolkit)

backreel_program(nvtx_ranges nvtx_ranges.cpp)
target_compile_options(nvtx_ranges PRIVATE -O0)
target_link_libraries(nvtx_ranges PRIVATE backreel_private_headers ${CMAKE_DL_LIBS})
add_dependencies(test_programs nvtx_tool nvtx_ranges)

add_test(NAME nvtx_ranges COMMAND env NVTX_INJECTION64_PATH=$<TARGET_FILE:nvtx_tool> $<TARGET_FILE:nvtx_ranges>)
add_test(NAME nvtx_without_tool COMMAND env -u NVTX_INJECTION64_PATH $<TARGET_FILE:nvtx_ranges>)

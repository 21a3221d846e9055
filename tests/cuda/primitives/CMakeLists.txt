if(NOT BACKREEL_WITH_CUDA)
  return()
endif()
add_test(NAME kit_refusals COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/refusals.sh ${CMAKE_CUDA_COMPILER} ${PROJECT_SOURCE_DIR})

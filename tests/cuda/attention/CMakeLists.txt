if(NOT BACKREEL_WITH_CUDA)
  return()
endif()
backreel_program(load_gpu load_gpu.cpp)
add_dependencies(test_programs load_gpu)
add_test(NAME attention_on_a_busy_gpu COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/busy_gpu.sh $<TARGET_FILE:load_gpu>
                                              $<TARGET_FILE:backreel_tests>)
set_tests_properties(attention_on_a_busy_gpu PROPERTIES SKIP_RETURN_CODE 77)

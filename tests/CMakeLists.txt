add_library(test_files STATIC support/test_files.cpp)
backreel_strict(test_files)
target_include_directories(test_files PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(test_files PRIVATE BACKREEL_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/core/files/samples")
add_subdirectory(fuzz)

add_library(test_support STATIC support/expect.cpp support/inputs.cpp)
backreel_strict(test_support)
target_link_libraries(test_support PUBLIC backreel::reference backreel_private_headers doctest::doctest test_files)
# The time goes into the library, so optimising the tests themselves would only slow the build.
target_compile_options(test_support PUBLIC -O0)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS
  api/*_test.cpp core/*_test.cpp autograd/*_test.cpp ops/*_test.cpp cuda/*_test.cpp
  ops/*_testing.cpp stress/*.cpp distributed/world_of_one_test.cpp)
backreel_program(backreel_tests main.cpp support/host_heap.cpp ${test_sources})
target_link_libraries(backreel_tests PRIVATE test_support backreel_world_of_one nlohmann_json::nlohmann_json
                                             dlpack::dlpack Eigen3::Eigen OpenMP::OpenMP_CXX)
target_precompile_headers(backreel_tests PRIVATE ../cmake/standard_headers.h support/testing.h)
# CMake's own prologue would make them system headers, and so hide their warnings.
set(CMAKE_PCH_PROLOGUE "")
set_source_files_properties(main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
if(BACKREEL_WITH_MPI)
  # Its header alone, for the one declaration that needs it.
  target_include_directories(backreel_tests SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(backreel_tests PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()
if(BACKREEL_WITH_CUDA)
  target_compile_definitions(backreel_tests PRIVATE BACKREEL_TESTS_HAVE_CUDA)
  target_link_libraries(backreel_tests PRIVATE CUDA::cudart_static)
endif()

add_custom_target(test_programs)
add_dependencies(test_programs backreel_tests)

# On each device: the quick subset, the same with poisoned and uncached buffers, and the rest but for the soak.
foreach(device cpu cuda)
  set(quick --test-case=*[${device}] --test-case-exclude=*[slow]*)
  add_test(NAME ${device}_quick COMMAND backreel_tests ${quick})
  add_test(NAME ${device}_debug_memory COMMAND backreel_tests ${quick})
  add_test(NAME ${device}_slow COMMAND backreel_tests "--test-case=*[slow] [${device}]" --test-case-exclude=soak*)
  set_tests_properties(${device}_quick PROPERTIES LABELS quick)
  set_tests_properties(${device}_debug_memory PROPERTIES ENVIRONMENT BACKREEL_DEBUG_MEMORY=1)
endforeach()
# The longest starts first, so that the run does not end on it.
set_tests_properties(cpu_slow PROPERTIES RESOURCE_LOCK much_memory COST 1000)
add_test(NAME cpu_portable COMMAND backreel_tests --test-case=*[cpu] --test-case-exclude=*[slow]*)
set_tests_properties(cpu_portable PROPERTIES ENVIRONMENT BACKREEL_CPU_VECTOR_LEVEL=portable)
set_tests_properties(cuda_quick cuda_debug_memory cuda_slow PROPERTIES
                     SKIP_REGULAR_EXPRESSION "There is no GPU" RESOURCE_LOCK gpu)

if(BACKREEL_BUILD_TOOLS)
  target_sources(backreel_tests PRIVATE tools/check_test.cpp tools/false_passes_test.cpp tools/json_test.cpp
                                        tools/knn_test.cpp tools/moe_test.cpp tools/rwkv7_test.cpp
                                        tools/sparse_attention_test.cpp)
  target_link_libraries(backreel_tests PRIVATE checker)

  backreel_program(copy_tensors core/files/copy_tensors.cpp)
  target_compile_options(copy_tensors PRIVATE -O0)
  add_dependencies(test_programs backreel-check copy_tensors)
  # Through env, which finds the Python of the moment, and says so where there is none.
  add_test(NAME exchange_with_python COMMAND env python3 ${CMAKE_CURRENT_SOURCE_DIR}/core/files/exchange_with_python.py
                                             $<TARGET_FILE:copy_tensors> $<TARGET_FILE:backreel-check>)
  set_tests_properties(exchange_with_python PROPERTIES SKIP_REGULAR_EXPRESSION "^Skipped: ;env: .*python3")
endif()

if(BACKREEL_BUILD_EXAMPLES)
  file(GLOB example_test_sources CONFIGURE_DEPENDS bench/*_test.cpp examples/*_test.cpp)
  if(TARGET published_model)
    target_link_libraries(backreel_tests PRIVATE published_model)
    set_property(SOURCE ${example_test_sources} APPEND PROPERTY
                 COMPILE_DEFINITIONS BACKREEL_PUBLISHED_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/examples/published")
    foreach(program print_tokens write_answers)
      backreel_program(${program} EXCLUDE_FROM_ALL examples/published/${program}.cpp)
      target_link_libraries(${program} PRIVATE published_model)
    endforeach()
    add_dependencies(test_programs generate finetune neighbours)
    add_test(NAME published_command_lines COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/published_command_lines.sh
                                                  $<TARGET_FILE:generate> $<TARGET_FILE:finetune>)
    add_test(NAME finetune_resume COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/finetune_resume.sh $<TARGET_FILE:finetune>)
    add_test(NAME neighbours COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/neighbours.sh $<TARGET_FILE:neighbours>)
  else()
    foreach(source IN LISTS example_test_sources)
      file(STRINGS ${source} needs_it REGEX "^#include .*published")
      if(needs_it)
        list(REMOVE_ITEM example_test_sources ${source})
      endif()
    endforeach()
  endif()
  target_sources(backreel_tests PRIVATE ${example_test_sources})
  target_link_libraries(backreel_tests PRIVATE benchmarks language_model backreel_world_of_one)
  backreel_program(rwkv_answers EXCLUDE_FROM_ALL examples/rwkv/rwkv_answers.cpp)
  target_link_libraries(rwkv_answers PRIVATE language_model backreel_world_of_one)
  add_dependencies(test_programs backreel_bench train_language_model ${BACKREEL_SHORT_EXAMPLES})

  foreach(example IN LISTS BACKREEL_SHORT_EXAMPLES)
    add_test(NAME example_${example} COMMAND ${example})
    set_tests_properties(example_${example} PROPERTIES LABELS quick SKIP_RETURN_CODE 77)
  endforeach()
  # Their steps are so short that threads which share their cores with another test mostly wait for each other.
  set_tests_properties(example_sparse_attention example_vq_autoencoder PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)
  add_test(NAME trainer_command_line
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/trainer_command_line.sh $<TARGET_FILE:train_language_model>)
  add_test(NAME trainer_checkpoints
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/trainer_checkpoints.sh $<TARGET_FILE:train_language_model>)
  add_test(NAME bench_program COMMAND backreel_bench gmm --case tiny --device cpu)
  add_test(NAME cpu_settings COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/core/cpu/settings.sh $<TARGET_FILE:backreel_bench>)
  add_test(NAME readme_snippet
           COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/readme_snippet.sh ${PROJECT_SOURCE_DIR})
endif()

if(BACKREEL_PYTHON)
  add_dependencies(test_programs backreel_python_stubs)
  add_test(NAME python COMMAND ${BACKREEL_PYTHON_EXECUTABLE} -m pytest -q WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python RESOURCE_LOCK gpu COST 900)
else()
  add_test(NAME python COMMAND echo "Skipped: BACKREEL_PYTHON is off")
  set_tests_properties(python PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
endif()

add_test(NAME old_nvcc COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/cuda/runtime/old_nvcc.sh ${CMAKE_COMMAND}
                               ${PROJECT_SOURCE_DIR} -G ${CMAKE_GENERATOR})
# CMake 4.4.0 stops with an error of its own at any toolkit that it does not accept.
set_tests_properties(old_nvcc PROPERTIES SKIP_REGULAR_EXPRESSION "Unknown CMake command ._CUDAToolkit_")
if(BACKREEL_WITH_CUDA)
  add_test(NAME architectures COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/cuda/runtime/architectures.sh ${CMAKE_COMMAND}
                                      ${PROJECT_SOURCE_DIR} ${CMAKE_CUDA_COMPILER} -G ${CMAKE_GENERATOR})
endif()
# ptxas before 13.4 miscompiles a cp.async with any cache hint. And a read through the non-coherent cache may be
# stale, or be moved ahead of the wait, in a kernel that starts while the one before it writes.
add_test(NAME unsafe_instructions COMMAND grep -rnE --exclude-dir=cpu "__ldg|__restrict|[.]nc[. ]|createpolicy|cache_hint"
                                          ${PROJECT_SOURCE_DIR}/cuda ${PROJECT_SOURCE_DIR}/core/kernels
                                          ${PROJECT_SOURCE_DIR}/ops)
set_tests_properties(unsafe_instructions PROPERTIES PASS_REGULAR_EXPRESSION "^\n?$")

add_test(NAME dev_script COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/dev_script.sh ${PROJECT_SOURCE_DIR}/dev)
add_test(NAME layers COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/layers.sh ${PROJECT_SOURCE_DIR})
add_test(NAME faults_fit_the_sources COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/faults/plant_faults.sh)

add_subdirectory(core/profiler)
add_subdirectory(cuda/attention)
add_subdirectory(cuda/primitives)
add_subdirectory(distributed)
add_subdirectory(manual)

# The ways that build the library again are left to ./dev check-all.
if(BACKREEL_INSTALL)
  add_dependencies(test_programs backreel_installed)
  set(ways find_package pkg_config)
  if(PROJECT_IS_TOP_LEVEL AND BACKREEL_BUILD_EXAMPLES AND BACKREEL_BUILD_TOOLS)
    list(APPEND ways archive)
  endif()
  foreach(way IN LISTS ways)
    add_test(NAME use_by_${way} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/package/use_from_outside.sh ${way}
             ${CMAKE_COMMAND} ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} -G ${CMAKE_GENERATOR})
    # Each writes the build's list of installed files.
    set_tests_properties(use_by_${way} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK install LABELS package
                                                  ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CUDACXX=${CMAKE_CUDA_COMPILER}")
  endforeach()
endif()

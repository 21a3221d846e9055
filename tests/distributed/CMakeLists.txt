if(NOT BACKREEL_WITH_MPI OR NOT MPIEXEC_EXECUTABLE)
  add_test(NAME distributed COMMAND ${CMAKE_COMMAND} -E echo "Skipped: this build has no MPI, or no mpirun.")
  set_tests_properties(distributed PROPERTIES SKIP_REGULAR_EXPRESSION "^Skipped: ")
  return()
endif()

backreel_program(backreel_ranks_tests main.cpp communicator_test.cpp data_parallel_test.cpp)
if(BACKREEL_BUILD_EXAMPLES)
  target_sources(backreel_ranks_tests PRIVATE language_model_test.cpp)
  target_link_libraries(backreel_ranks_tests PRIVATE language_model)
endif()
target_link_libraries(backreel_ranks_tests PRIVATE test_support backreel::distributed)
if(BACKREEL_WITH_NCCL)
  target_compile_definitions(backreel_ranks_tests PRIVATE BACKREEL_TESTS_HAVE_NCCL)
  target_link_libraries(backreel_ranks_tests PRIVATE NCCL::nccl CUDA::cudart_static)
endif()

backreel_program(end_badly end_badly.cpp)
target_link_libraries(end_badly PRIVATE backreel::distributed)
target_compile_options(end_badly PRIVATE -O0)
add_dependencies(test_programs backreel_ranks_tests end_badly)

# The ranks stay on this machine, and share its cores with each other and with other tests.
set(one_machine
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo
  NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none
  OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_odls_base_sigkill_timeout=0
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  # MPI does not free all that it allocates.
  ASAN_OPTIONS=detect_leaks=0
  BACKREEL_WITH_NCCL=${BACKREEL_WITH_NCCL})

function(add_ranks_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${one_machine};${arg_ENVIRONMENT}" TIMEOUT 600)
  if(name MATCHES cuda)
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "There is no GPU" RESOURCE_LOCK gpu)
  endif()
endfunction()

set(tests $<TARGET_FILE:backreel_ranks_tests>)
foreach(device cpu cuda)
  set(quick ${tests} --test-case=*[${device}] --test-case-exclude=*[slow]*)
  add_ranks_test(${device}_1_rank COMMAND ${MPIEXEC_EXECUTABLE} -n 1 ${quick})
  add_ranks_test(${device}_2_ranks COMMAND ${MPIEXEC_EXECUTABLE} -n 2 ${quick})
  add_ranks_test(${device}_2_ranks_slow COMMAND ${MPIEXEC_EXECUTABLE} -n 2 ${tests} "--test-case=*[slow] [${device}]")
  add_ranks_test(${device}_3_ranks COMMAND ${MPIEXEC_EXECUTABLE} -n 3 ${quick}
                 ENVIRONMENT OMPI_MCA_btl=self,tcp BACKREEL_DEBUG_MEMORY=1)
endforeach()
set_tests_properties(cpu_2_ranks_slow PROPERTIES RESOURCE_LOCK much_memory)
add_ranks_test(ranks_ending_badly
               COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/endings.sh ${MPIEXEC_EXECUTABLE} $<TARGET_FILE:end_badly>)
if(BACKREEL_BUILD_EXAMPLES)
  add_ranks_test(trainer_ranks COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/trainer_ranks.sh
                                       $<TARGET_FILE:train_language_model> ${MPIEXEC_EXECUTABLE})
  add_ranks_test(example_data_parallel COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:data_parallel>
                 ENVIRONMENT CUDA_VISIBLE_DEVICES=)
  add_dependencies(test_programs data_parallel)
endif()

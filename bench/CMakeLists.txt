# For each NAME, ops/NAME.cpp defines NAME_benchmark().
set(ops gmm moe token_shift rwkv7 rwkv7_block topk nearest knn knn_index kmeans attention indexer sparse_attention
        head linear model step tape)

list(TRANSFORM ops APPEND "_benchmark()" OUTPUT_VARIABLE op_functions)
list(JOIN op_functions ";\nBenchmark " op_declarations)
list(JOIN op_functions ", " op_calls)
configure_file(harness/all_benchmarks.h.in generated/bench/harness/all_benchmarks.h @ONLY)

# Everything of the program but main, so that the tests can reach it.
backreel_glob(sources harness/*.cpp ops/*.cpp)
add_library(benchmarks STATIC ${sources} harness/machines/cpu.cpp)
backreel_host_code(benchmarks)
target_include_directories(benchmarks PUBLIC ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(benchmarks
  PUBLIC backreel::backreel backreel::reference
  PRIVATE language_model published_network backreel_world_of_one CLI11::CLI11
          nlohmann_json::nlohmann_json)
# No timed work is in these, and optimising their templates would only slow the build.
set_source_files_properties(harness/flags.cpp harness/json.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

# A target of its own in every build, so that clang-tidy finds its flags.
add_library(bench_no_gpu OBJECT harness/machines/no_gpu.cpp)
backreel_strict(bench_no_gpu)
target_link_libraries(bench_no_gpu PRIVATE backreel::backreel backreel_private_headers)

if(BACKREEL_WITH_CUDA)
  target_sources(benchmarks PRIVATE harness/machines/gpu.cpp harness/machines/gpu_traffic.cu)
  target_link_libraries(benchmarks PRIVATE CUDA::cudart_static CUDA::cublas)
  set_target_properties(benchmarks PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
else()
  target_link_libraries(benchmarks PRIVATE bench_no_gpu)
endif()

backreel_program(backreel_bench main.cpp)
target_link_libraries(backreel_bench PRIVATE benchmarks)

# One unoptimised copy of CLI11 serves all the studies.
add_library(study_command_line STATIC studies/command_line.cpp)
backreel_strict(study_command_line)
target_compile_options(study_command_line PRIVATE -O0)
target_include_directories(study_command_line PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(study_command_line PRIVATE CLI11::CLI11)

# Builds studies/NAME.cpp, linked with the libraries that follow the name.
function(backreel_study name)
  backreel_program(${name} studies/${name}.cpp)
  target_link_libraries(${name} PRIVATE ${ARGN} study_command_line)
endfunction()

backreel_study(measure_growth)
target_compile_options(measure_growth PRIVATE -O0) # All of its time is in the library.
backreel_study(measure_loading)
backreel_study(measure_scaling benchmarks)
backreel_study(measure_data_parallel language_model backreel_best_world)
target_sources(measure_data_parallel PRIVATE ops/step_batches.cpp)
if(BACKREEL_BUILD_TOOLS)
  backreel_study(measure_checking checker)
endif()

# compare_with_peers.py builds and loads this. It runs only on the machine that compiled it.
add_library(eigen_peer MODULE EXCLUDE_FROM_ALL peers/eigen_peer.cpp)
backreel_strict(eigen_peer)
backreel_use_eigen(eigen_peer PeerEigen)
target_link_libraries(eigen_peer PRIVATE OpenMP::OpenMP_CXX)
# GCC 12 warns falsely inside its own AVX-512 headers.
target_compile_options(eigen_peer PRIVATE -O3 -march=native -DNDEBUG
                                          $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

# python/measure_calls.py loads this.
add_library(cpp_calls MODULE EXCLUDE_FROM_ALL python/cpp_calls.cpp)
backreel_strict(cpp_calls)
target_link_libraries(cpp_calls PRIVATE backreel::backreel $<TARGET_NAME_IF_EXISTS:dlpack::dlpack>)
target_link_options(cpp_calls PRIVATE LINKER:--exclude-libs,ALL)

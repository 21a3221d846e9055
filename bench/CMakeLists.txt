# For each NAME, ops/NAME.cpp defines NAME_benchmark().
set(ops gmm token_shift topk nearest step tape)

list(TRANSFORM ops APPEND "_benchmark()" OUTPUT_VARIABLE op_functions)
list(JOIN op_functions ";\nBenchmark " op_declarations)
list(JOIN op_functions ", " op_calls)
configure_file(harness/all_benchmarks.h.in generated/bench/harness/all_benchmarks.h @ONLY)

# Everything of the program but main, so that the tests can reach it.
backreel_glob(sources harness/*.cpp ops/*.cpp)
add_library(benchmarks STATIC ${sources} harness/machines/cpu.cpp)
backreel_strict(benchmarks)
target_include_directories(benchmarks PUBLIC ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(benchmarks
  PUBLIC backreel::backreel backreel::reference
  PRIVATE language_model backreel_world_of_one CLI11::CLI11 nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
# No timed work is in these, and optimising their templates would only slow the build.
set_source_files_properties(harness/flags.cpp harness/json.cpp PROPERTIES COMPILE_OPTIONS -O0)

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

backreel_program(measure_growth studies/measure_growth.cpp)
target_link_libraries(measure_growth PRIVATE CLI11::CLI11)
target_compile_options(measure_growth PRIVATE -O0)
if(BACKREEL_BUILD_TOOLS)
  backreel_program(measure_checking studies/measure_checking.cpp)
  target_link_libraries(measure_checking PRIVATE checker)
endif()
backreel_program(measure_loading studies/measure_loading.cpp)
backreel_program(measure_scaling studies/measure_scaling.cpp)
target_link_libraries(measure_scaling PRIVATE benchmarks)
backreel_program(measure_data_parallel studies/measure_data_parallel.cpp ops/step_batches.cpp)
target_link_libraries(measure_data_parallel PRIVATE language_model backreel_best_world)

# compare_with_peers.py builds and loads this. It runs only on the machine that compiled it.
add_library(eigen_peer MODULE EXCLUDE_FROM_ALL peers/eigen_peer.cpp)
backreel_strict(eigen_peer)
backreel_use_eigen(eigen_peer PeerEigen)
target_link_libraries(eigen_peer PRIVATE OpenMP::OpenMP_CXX)
# GCC 12 warns falsely inside its own AVX-512 headers.
target_compile_options(eigen_peer PRIVATE -O3 -march=native -DNDEBUG
                                          $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

backreel_glob(sources *.cpp)
backreel_library(backreel_reference ${sources})
backreel_library_code(backreel_reference)
backreel_use_eigen(backreel_reference backreel_reference_eigen)
# For core's error messages and threads.
target_include_directories(backreel_reference PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(backreel_reference PUBLIC backreel)
backreel_public_headers(backreel_reference)
target_compile_options(backreel_reference PRIVATE -fopenmp-simd)

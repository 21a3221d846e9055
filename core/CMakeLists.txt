include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" BACKREEL_IS_X86_64)

backreel_glob(sources cpu/*.cpp profiler/*.cpp runtime/*.cpp tensor/*.cpp util/*.cpp)
if(NOT BACKREEL_IS_X86_64)
  list(FILTER sources EXCLUDE REGEX "_avx2[.]cpp$")
endif()
backreel_module(backreel_core ${sources})
target_link_libraries(backreel_core PRIVATE xxHash::xxhash)
if(BACKREEL_WITH_CUDA)
  target_link_libraries(backreel_core PRIVATE CUDA::toolkit)  # For NVTX, which is header-only.
endif()
set_source_files_properties(cpu/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)

backreel_glob(sources files/*.cpp)
backreel_module(backreel_files ${sources})
target_link_libraries(backreel_files PRIVATE nlohmann_json::nlohmann_json LibZip::zip)
target_link_libraries(backreel PRIVATE LibZip::zip)
# A namespace of its own, so that a user's release of the library cannot replace ours at link time.
target_compile_definitions(backreel_files PRIVATE nlohmann=backreel_json)

backreel_public_headers(backreel)

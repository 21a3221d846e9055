if(BACKREEL_WITH_CUDA)
  set(backends with_cuda)
else()
  set(backends cpu_only)
endif()

add_library(backreel_core_headers INTERFACE)
target_include_directories(backreel_core_headers INTERFACE include . kernels backends/${backends})

backreel_module(backreel_core
  allocator.cpp apply.cpp blob.cpp capture.cpp checks.cpp copy.cpp creation.cpp device.cpp dtype.cpp fault.cpp
  footprint.cpp fork.cpp integer_range.cpp layout.cpp memory.cpp message.cpp overlap.cpp own_kernels.cpp pieces.cpp
  print.cpp random.cpp runtime.cpp shape.cpp storage_version.cpp tensor.cpp
  profiler/log.cpp profiler/profiler.cpp profiler/span.cpp
  cpu/dense_map.cpp cpu/fingerprint.cpp cpu/hash.cpp cpu/kernels.cpp cpu/parallel.cpp cpu/quota.cpp cpu/runtime.cpp
  cpu/scratch.cpp cpu/tasks.cpp cpu/threads.cpp cpu/vector_level.cpp)
target_link_libraries(backreel_core PRIVATE backreel_core_headers OpenMP::OpenMP_CXX xxHash::xxhash)
target_compile_definitions(backreel_core PRIVATE XXH_INLINE_ALL)
backreel_keep_small(print.cpp profiler/profiler.cpp)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" BACKREEL_IS_X86_64)
if(BACKREEL_IS_X86_64)
  target_sources(backreel_core PRIVATE cpu/hash_avx2.cpp)
  set_source_files_properties(cpu/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

backreel_module(backreel_files
  files/checksums.cpp files/elements.cpp files/encoding.cpp files/file_checks.cpp files/input_file.cpp
  files/json.cpp files/other_formats.cpp files/output_file.cpp files/path_lock.cpp files/printable.cpp
  files/npy.cpp files/npy_dictionary.cpp files/npy_header.cpp files/npz.cpp files/zip_archive.cpp
  files/safetensors_header.cpp files/safetensors_reader.cpp files/safetensors_writer.cpp files/shard_index.cpp)
target_link_libraries(backreel_files PRIVATE backreel_core_headers nlohmann_json::nlohmann_json LibZip::zip)
target_link_libraries(backreel PRIVATE LibZip::zip)
# A namespace of its own, so that a user's release of the library cannot replace ours at link time.
target_compile_definitions(backreel_files PRIVATE nlohmann=backreel_json)

backreel_public_headers(backreel)

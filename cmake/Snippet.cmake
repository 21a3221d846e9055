# `./dev snippet` writes an #include of the user's file here, so a new snippet needs no new configuration.
set(snippet_source ${PROJECT_BINARY_DIR}/snippet.cpp)
if(NOT EXISTS ${snippet_source})
  file(WRITE ${snippet_source} "")
endif()
add_executable(snippet EXCLUDE_FROM_ALL ${snippet_source})
target_link_libraries(snippet PRIVATE backreel::reference backreel_best_world Eigen3::Eigen)
# A snippet that uses neither MPI nor NCCL does not load them.
target_link_options(snippet PRIVATE LINKER:--as-needed)
# The user's asserts are checks, so they stay on.
target_compile_options(snippet PRIVATE -UNDEBUG -Wall)
set_target_properties(snippet PROPERTIES EXPORT_COMPILE_COMMANDS OFF CXX_SCAN_FOR_MODULES OFF)

find_package(PCRE2 QUIET)
if(NOT PCRE2_FOUND)
  message(STATUS "backreel: building without generate and finetune, which need PCRE2. Install libpcre2-dev, or add "
                 "the prefix that has it to CMAKE_PREFIX_PATH.")
  return()
endif()

# Everything but the two mains, so that the tests can reach it.
backreel_glob(sources *.cpp)
list(FILTER sources EXCLUDE REGEX "/(generate|finetune)[.]cpp$")
add_library(published_model STATIC ${sources})
backreel_host_code(published_model)
target_link_libraries(published_model PUBLIC trainer_support
                                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json PCRE2::8BIT)
# Optimising CLI11's templates would only slow the build.
backreel_glob(flags_sources *flags.cpp)
set_source_files_properties(${flags_sources} PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

foreach(program generate finetune)
  backreel_program(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE published_model)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endforeach()
target_link_libraries(finetune PRIVATE backreel_world_of_one)

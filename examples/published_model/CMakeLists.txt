# The part that needs no tokenizer, and so no PCRE2. The benchmark uses it too.
set(network_sources config.cpp decoder.cpp json_file.cpp model.cpp trainer.cpp weights.cpp)
list(TRANSFORM network_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
add_library(published_network STATIC ${network_sources})
backreel_host_code(published_network)
target_link_libraries(published_network PUBLIC trainer_support PRIVATE nlohmann_json::nlohmann_json)

find_package(PCRE2 QUIET)
if(NOT PCRE2_FOUND)
  message(STATUS "backreel: building without generate, finetune and neighbours, which need PCRE2. Install "
                 "libpcre2-dev, or add the prefix that has it to CMAKE_PREFIX_PATH.")
  return()
endif()

# All else but the mains, so that the tests can reach it.
backreel_glob(sources *.cpp)
list(FILTER sources EXCLUDE REGEX "/(generate|finetune|neighbours)[.]cpp$")
list(REMOVE_ITEM sources ${network_sources})
add_library(published_model STATIC ${sources})
backreel_host_code(published_model)
target_link_libraries(published_model PUBLIC published_network
                                      PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json PCRE2::8BIT)
# Optimising CLI11's templates would only slow the build.
backreel_glob(flags_sources *flags.cpp)
set_source_files_properties(${flags_sources} PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

foreach(program generate finetune neighbours)
  backreel_program(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE published_model)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
endforeach()
target_link_libraries(finetune PRIVATE backreel_world_of_one)

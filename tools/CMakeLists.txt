# Everything of the program but main, so that the tests can reach it.
backreel_glob(sources check/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main[.]cpp$")
add_library(checker STATIC ${sources})
backreel_host_code(checker)
# It uses the library's internals to read npy headers and to format messages.
target_link_libraries(checker PUBLIC backreel_private_headers
                              PRIVATE backreel::reference CLI11::CLI11 nlohmann_json::nlohmann_json)
# The time goes into the library, and optimising these templates would only slow the build.
set_source_files_properties(check/flags.cpp check/json.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

backreel_program(backreel-check check/main.cpp)
target_link_libraries(backreel-check PRIVATE checker)
backreel_install_program(backreel-check)

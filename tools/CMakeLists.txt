# Everything of the program but main, so that the tests can reach it.
add_library(checker STATIC
  check/bias.cpp check/case.cpp check/files.cpp check/flags.cpp check/gmm.cpp check/json.cpp check/nearest.cpp
  check/program.cpp check/ranking.cpp check/source.cpp check/token_shift.cpp check/topk.cpp check/verdict.cpp)
backreel_strict(checker)
# It lists npy files and words its findings with the library's own internals.
target_link_libraries(checker PUBLIC backreel_private_headers
                              PRIVATE backreel::reference CLI11::CLI11 nlohmann_json::nlohmann_json)
# The time goes into the library, and optimising these templates would only slow the build.
set_source_files_properties(check/flags.cpp check/json.cpp PROPERTIES COMPILE_OPTIONS -O0)

backreel_program(backreel-check check/main.cpp)
target_link_libraries(backreel-check PRIVATE checker)
backreel_install_program(backreel-check)

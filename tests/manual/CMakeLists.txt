set(patterns README.md CHANGELOG.md CONTRIBUTING.md docs/*/*.md)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB pages CONFIGURE_DEPENDS ${patterns})

add_custom_command(OUTPUT pages.cpp
  COMMAND ${CMAKE_COMMAND} "-DPAGES=${pages}" -DOUTPUT=pages.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/gather_snippets.cmake
  DEPENDS ${pages} gather_snippets.cmake
  COMMENT "Gathering the manual's snippets" VERBATIM)
# A snippet may name a result only to show it.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/pages.cpp PROPERTIES
                            COMPILE_OPTIONS "-Wno-unused-variable;-Wno-unused-but-set-variable")

backreel_program(manual_snippets main.cpp ${CMAKE_CURRENT_BINARY_DIR}/pages.cpp)
target_compile_options(manual_snippets PRIVATE -O0)
target_link_libraries(manual_snippets PRIVATE backreel::reference backreel_best_world test_files dlpack::dlpack
                                              Eigen3::Eigen)
add_dependencies(test_programs manual_snippets)

add_test(NAME manual_snippets COMMAND manual_snippets)
add_test(NAME manual_text COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check_text.sh ${pages})
set_tests_properties(manual_snippets manual_text PROPERTIES LABELS quick)
# Its ops are so short that threads which share their cores with another test mostly wait for each other.
set_tests_properties(manual_snippets PROPERTIES ENVIRONMENT OMP_NUM_THREADS=1)

# A user's project: it enables only CXX, and sets no language standard.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)

if(BACKREEL_URL)
  include(FetchContent)
  FetchContent_Declare(backreel GIT_REPOSITORY ${BACKREEL_URL} GIT_TAG main)
  FetchContent_MakeAvailable(backreel)
else()
  find_package(backreel 0.1 REQUIRED)
endif()

add_executable(train ../../examples/train_in_20_lines.cpp)
target_link_libraries(train PRIVATE backreel::backreel)

add_executable(compare ../../examples/gradient_table.cpp)
target_link_libraries(compare PRIVATE backreel::reference)

# A user's project: it enables only CXX, and sets no language standard.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)

if(BACKREEL_URL)
  include(FetchContent)
  FetchContent_Declare(backreel GIT_REPOSITORY ${BACKREEL_URL} GIT_TAG main)
  FetchContent_MakeAvailable(backreel)
else()
  find_package(backreel 0.1 REQUIRED)
  if(TARGET MPI::MPI_CXX)
    message(FATAL_ERROR "the main library has looked for MPI")
  endif()
  if(backreel_WITH_MPI)
    find_package(backreel 0.1 REQUIRED COMPONENTS distributed)
  endif()
endif()

add_executable(train ../../examples/train_in_20_lines.cpp)
target_link_libraries(train PRIVATE backreel::backreel)

add_executable(compare ../../examples/gradient_table.cpp)
target_link_libraries(compare PRIVATE backreel::reference)

if(backreel_WITH_MPI OR TARGET backreel::distributed)
  add_executable(together ../../examples/data_parallel.cpp)
  target_link_libraries(together PRIVATE backreel::distributed)
endif()

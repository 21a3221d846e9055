include(FetchContent)

# Makes `target` available: from an installed package, or else from a pinned release. All of these are
# header-only, so their own build scripts are not run. HEADER finds one that distributions install without a CMake package.
function(backreel_require package)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "VERSION;TARGET;REPOSITORY;TAG;INCLUDE;HEADER" "")
  if(NOT TARGET ${arg_TARGET})
    find_package(${package} ${arg_VERSION} QUIET NO_MODULE)
  endif()
  if(TARGET ${arg_TARGET})
    return()
  endif()
  if(arg_HEADER)
    find_path(${package}_INCLUDE_DIR ${arg_HEADER})
    if(${package}_INCLUDE_DIR)
      add_library(${arg_TARGET} INTERFACE IMPORTED)
      target_include_directories(${arg_TARGET} INTERFACE ${${package}_INCLUDE_DIR})
      return()
    endif()
  endif()
  message(STATUS "backreel: ${package} is not installed, so fetching ${arg_TAG}")
  string(TOLOWER backreel_${package} name)
  FetchContent_Declare(${name} GIT_REPOSITORY ${arg_REPOSITORY} GIT_TAG ${arg_TAG} GIT_SHALLOW ON
                       SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${name})
  add_library(${arg_TARGET} INTERFACE IMPORTED)
  target_include_directories(${arg_TARGET} INTERFACE ${${name}_SOURCE_DIR}/${arg_INCLUDE})
endfunction()

find_package(OpenMP REQUIRED COMPONENTS CXX)
list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
find_package(LibZip REQUIRED)
backreel_require(Eigen3 VERSION 3.4 TARGET Eigen3::Eigen
                 REPOSITORY https://gitlab.com/libeigen/eigen.git TAG 3.4.0)
backreel_require(nlohmann_json VERSION 3.10 TARGET nlohmann_json::nlohmann_json
                 REPOSITORY https://github.com/nlohmann/json.git TAG v3.11.3 INCLUDE single_include)
backreel_require(xxHash VERSION 0.8 TARGET xxHash::xxhash HEADER xxhash.h
                 REPOSITORY https://github.com/Cyan4973/xxHash.git TAG v0.8.2)
if(BACKREEL_BUILD_EXAMPLES OR BACKREEL_BUILD_TOOLS)
  backreel_require(CLI11 VERSION 2.1 TARGET CLI11::CLI11
                   REPOSITORY https://github.com/CLIUtils/CLI11.git TAG v2.4.2 INCLUDE include)
endif()
if(BACKREEL_BUILD_TESTS)
  backreel_require(doctest VERSION 2.4 TARGET doctest::doctest
                   REPOSITORY https://github.com/doctest/doctest.git TAG v2.4.11)
endif()
if(BACKREEL_BUILD_TESTS OR BACKREEL_PYTHON)
  backreel_require(dlpack TARGET dlpack::dlpack REPOSITORY https://github.com/dmlc/dlpack.git TAG v1.1 INCLUDE include)
endif()

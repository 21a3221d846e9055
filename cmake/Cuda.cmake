# Decides BACKREEL_WITH_CUDA, and enables the language if so.

set(BACKREEL_WITH_CUDA OFF)
if(NOT BACKREEL_CUDA)
  return()
endif()

# This also looks in /usr/local/cuda, which is often missing from PATH. Before 12.1, PTX has no st.async.
if(BACKREEL_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.1 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    message(STATUS "backreel: no CUDA Toolkit 12.1 or later with nvcc, so this build is CPU-only")
    return()
  endif()
else()
  find_package(CUDAToolkit 12.1 REQUIRED)
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE FILEPATH "The CUDA compiler")
endif()
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for anything newer.
set(default_architectures 80 90-real)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${default_architectures})
endif()
enable_language(CUDA)

# The kernels need Ampere, but a parent project that enabled CUDA may have nvcc's older default.
list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^([1-7][0-9](-.*)?|all.*)$")
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES ${default_architectures})
endif()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # These releases do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(BACKREEL_WITH_CUDA ON)

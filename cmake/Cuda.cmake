# Decides BACKREEL_WITH_CUDA, and enables the language if so.

set(BACKREEL_WITH_CUDA OFF)
if(NOT BACKREEL_CUDA)
  return()
endif()

# The check that builds with an old nvcc may have to take one from before this.
if(NOT DEFINED BACKREEL_OLDEST_CUDA)
  set(BACKREEL_OLDEST_CUDA 12.5)
endif()

# This also looks in /usr/local/cuda, which is often missing from PATH.
if(BACKREEL_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit ${BACKREEL_OLDEST_CUDA} QUIET)
  if(CUDAToolkit_VERSION AND CUDAToolkit_VERSION VERSION_LESS BACKREEL_OLDEST_CUDA)
    message(WARNING "backreel: this build is CPU-only, because the GPU backend needs CUDA ${BACKREEL_OLDEST_CUDA} or "
                    "later, but the nvcc that it found is of ${CUDAToolkit_VERSION}. Delete ${CMAKE_BINARY_DIR} "
                    "and put a newer nvcc first in PATH, or pass -DBACKREEL_CUDA=OFF.")
    return()
  elseif(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    message(STATUS "backreel: no CUDA Toolkit with nvcc, so this build is CPU-only")
    return()
  endif()
else()
  find_package(CUDAToolkit ${BACKREEL_OLDEST_CUDA} REQUIRED)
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

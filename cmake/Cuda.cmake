# Decides BACKREEL_WITH_CUDA, and if so enables the language and settles the architectures.

set(BACKREEL_WITH_CUDA OFF)
set(BACKREEL_WITH_SM90 OFF)
if(NOT BACKREEL_CUDA)
  return()
endif()

set(BACKREEL_OLDEST_CUDA 12.5)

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
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "The GPUs to compile for")
endif()
set(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
# The kernels need Ampere, but a parent project that enabled CUDA may have nvcc's older default.
list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^([1-7][0-9](-.*)?|all.*)$")
if(NOT CMAKE_CUDA_ARCHITECTURES)
  # Machine code for Ampere and Ada, Hopper and both Blackwells, and PTX that the driver compiles for any other.
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real 100-real 120-real)
endif()
# A GPU that is newer than nvcc gets that PTX too.
execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known_to_nvcc)
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  string(REGEX MATCH "^[0-9][0-9][0-9]-real$" is_after_hopper ${architecture})
  string(REPLACE -real "" number ${architecture})
  if(is_after_hopper AND NOT known_to_nvcc MATCHES "sm_${number}")
    list(REMOVE_ITEM CMAKE_CUDA_ARCHITECTURES ${architecture} 80 80-real)
    list(PREPEND CMAKE_CUDA_ARCHITECTURES 80)
  endif()
endforeach()
enable_language(CUDA)

# Hopper's own kernels are left out only where Hopper could run none of the others.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|native|8[0-9](-virtual)?(;|$))")
  set(BACKREEL_WITH_SM90 ON)
endif()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # These releases do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(BACKREEL_WITH_CUDA ON)

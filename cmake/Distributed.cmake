# Decides BACKREEL_WITH_MPI and BACKREEL_WITH_NCCL.

# Looks for a package as the option BACKREEL_<package> asks.
macro(backreel_find_optional package version)
  if(BACKREEL_${package} STREQUAL "AUTO")
    find_package(${package} ${version} QUIET ${ARGN})
  elseif(BACKREEL_${package})
    find_package(${package} ${version} REQUIRED ${ARGN})
  endif()
  if(BACKREEL_${package} AND ${package}_FOUND)
    set(BACKREEL_WITH_${package} ON)
  else()
    message(STATUS "backreel: building without ${package}")
  endif()
endmacro()

set(BACKREEL_WITH_MPI OFF)
set(BACKREEL_WITH_NCCL OFF)

# The C++ bindings are gone from the standard, and a parent project that wants them has said so already.
if(NOT DEFINED MPI_CXX_SKIP_MPICXX)
  set(MPI_CXX_SKIP_MPICXX ON)
endif()
backreel_find_optional(MPI 3 COMPONENTS CXX)

if(BACKREEL_WITH_MPI AND BACKREEL_WITH_CUDA)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
  backreel_find_optional(NCCL 2.14)
elseif(BACKREEL_NCCL AND NOT BACKREEL_NCCL STREQUAL "AUTO")
  message(FATAL_ERROR "backreel: BACKREEL_NCCL needs both MPI and CUDA")
endif()

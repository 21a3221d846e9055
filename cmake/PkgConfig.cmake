# Writes and installs a .pc file for each library. They find the others from their own place, so an install can move.

set(pc_dir ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH includes_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# STATIC_NEEDS go into Libs, not Libs.private: an install has one kind of library, so --static is no choice.
function(backreel_pkg_config target pc_description)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "REQUIRES;VARIABLE" "STATIC_NEEDS")
  string(REPLACE _ - pc_name ${target})
  set(pc_requires ${arg_REQUIRES})
  set(pc_libraries -l${target})
  if(NOT BUILD_SHARED_LIBS)
    set(pc_variables ${arg_VARIABLE})
    list(APPEND pc_libraries ${arg_STATIC_NEEDS})
  endif()
  list(JOIN pc_libraries " " pc_libraries)
  configure_file(cmake/backreel.pc.in ${pc_name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${pc_name}.pc DESTINATION ${pc_dir})
endfunction()

set(cuda_needs "")
if(BACKREEL_WITH_CUDA)
  set(cuda_needs VARIABLE cudalibdir=${CUDAToolkit_LIBRARY_DIR}
      STATIC_NEEDS -L\${cudalibdir} -Wl,-rpath,\${cudalibdir} -lcudart_static -lcublas -lcublasLt -ldl -lrt)
endif()
set(zip_needs "")
if(NOT BUILD_SHARED_LIBS)
  set(zip_needs REQUIRES libzip)
endif()
backreel_pkg_config(backreel "${PROJECT_DESCRIPTION}" ${zip_needs} STATIC_NEEDS ${OpenMP_CXX_FLAGS} -pthread ${cuda_needs})
backreel_pkg_config(backreel_reference "backreel's headline ops in plain Eigen" REQUIRES "backreel = ${PROJECT_VERSION}")

if(BACKREEL_WITH_MPI)
  set(nccl_needs "")
  if(BACKREEL_WITH_NCCL)
    cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_dir)
    cmake_path(GET NCCL_LIBRARY FILENAME nccl_file)
    set(nccl_needs VARIABLE nccllibdir=${nccl_dir}
        STATIC_NEEDS -L\${nccllibdir} -Wl,-rpath,\${nccllibdir} -l:${nccl_file})
  endif()
  backreel_pkg_config(backreel_distributed "Data-parallel training for backreel; link it with mpicxx"
                      REQUIRES "backreel = ${PROJECT_VERSION}" ${nccl_needs})
endif()

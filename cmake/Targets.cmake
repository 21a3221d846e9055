# All that `cmake --install` needs.
add_custom_target(backreel_installed)

# Private includes are written from the root. tests/layers.sh checks where they point.
add_library(backreel_private_headers INTERFACE)
target_include_directories(backreel_private_headers INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/core/include)
target_compile_definitions(backreel_private_headers INTERFACE BACKREEL_WITH_CUDA=$<BOOL:${BACKREEL_WITH_CUDA}>)

# The language and warnings for all of the project's own code.
function(backreel_strict target)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
                                             CXX_SCAN_FOR_MODULES OFF)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic>
                                           $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>)
  # doctest names its tests with __COUNTER__, libstdc++ 12's stable_sort calls what it has deprecated, and
  # `omp simd` is only a hint.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unknown-warning-option
                                           -Wno-c2y-extensions -Wno-deprecated-declarations -Wno-pass-failed>)
  if(BACKREEL_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Werror>
                                             $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  endif()
endfunction()

# For code that goes into an installed library.
function(backreel_library_code target)
  backreel_strict(${target})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # The headers mark no exports, so a parent project's visibility must not apply.
  foreach(visibility CXX_VISIBILITY_PRESET CUDA_VISIBILITY_PRESET VISIBILITY_INLINES_HIDDEN)
    set_property(TARGET ${target} PROPERTY ${visibility})
  endforeach()
  # Exact results need each operation rounded as written, and integers that wrap. A loop with a condition
  # is vectorised only if arithmetic cannot trap. A parent project that sets no build type should still get
  # fast kernels.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -fno-fast-math -fno-math-errno -fno-trapping-math -fwrapv>
    $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>
    $<$<CONFIG:>:-O3>)
endfunction()

# An installed target finds backreel's shared libraries from its own place, and others where it was linked with them.
function(backreel_relocatable target folder)
  file(RELATIVE_PATH to_libraries ${folder} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  if(BUILD_SHARED_LIBS)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH $ORIGIN/${to_libraries})
  endif()
  add_dependencies(backreel_installed ${target})
endfunction()

# A library for users: backreel_NAME is backreel::NAME to them. Releases keep the API but not the ABI, so each minor
# one has a soname of its own.
function(backreel_library target)
  string(REPLACE backreel_ "" name ${target})
  add_library(${target} ${ARGN})
  add_library(backreel::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION}
                                             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  backreel_relocatable(${target} ${CMAKE_INSTALL_FULL_LIBDIR})
endfunction()

# Offers this folder's include/ to users of `library`, and installs it.
function(backreel_public_headers library)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  if(BACKREEL_INSTALL)
    install(DIRECTORY include/ TYPE INCLUDE)
  endif()
endfunction()

# The sources of this folder that match any of the patterns.
function(backreel_glob variable)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# A library's code in C++. Parsing the standard headers takes half the time of a small file, so all of it shares
# the first target's precompiled copy, and for that the same flags.
function(backreel_host_code target)
  backreel_library_code(${target})
  target_link_libraries(${target} PRIVATE backreel_private_headers OpenMP::OpenMP_CXX)
  get_property(first GLOBAL PROPERTY BACKREEL_PRECOMPILED_BY)
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/standard_headers.h)
    set_property(GLOBAL PROPERTY BACKREEL_PRECOMPILED_BY ${target})
  endif()
endfunction()

# A part of the library. Of the public headers it sees core's, and those that it adds.
function(backreel_module target)
  add_library(${target} OBJECT ${ARGN})
  target_sources(backreel PRIVATE $<TARGET_OBJECTS:${target}>)
  if(ARGN MATCHES "[.]cu(;|$)")
    backreel_library_code(${target})
  else()
    backreel_host_code(${target})
  endif()
endfunction()

# For a target with kernels that use the private headers.
function(backreel_cuda_code target)
  target_link_libraries(${target} PRIVATE backreel_private_headers CUDA::cudart_static)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  # Params use std::array and std::min. As on the CPU, a multiply and an add fuse only where the code says fma.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr --fmad=false -Xfatbin=-compress-all>)
endfunction()

# wgmma exists on sm_90a alone, so these kernels have one architecture whatever the others have. They have few
# registers to spare, and a spill would cost speed that no test sees.
function(backreel_sm90_code target)
  backreel_cuda_code(${target})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warn-on-spills)
endfunction()

# Eigen's templates are compiled for one instruction set. Under a namespace of its own, our copy cannot be
# swapped at link time for one that the user's program built with other flags.
function(backreel_use_eigen target namespace)
  target_include_directories(${target} SYSTEM PRIVATE $<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(${target} PRIVATE Eigen=${namespace} EIGEN_DONT_PARALLELIZE)
endfunction()

function(backreel_program target)
  add_executable(${target} ${ARGN})
  backreel_strict(${target})
  target_link_libraries(${target} PRIVATE backreel::backreel)
endfunction()

function(backreel_install_program target)
  if(BACKREEL_INSTALL)
    backreel_relocatable(${target} ${CMAKE_INSTALL_FULL_BINDIR})
    install(TARGETS ${target})
  endif()
endfunction()

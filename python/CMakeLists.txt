# The package is assembled in python/backreel of the build folder, where the tests import it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
set(BACKREEL_PYTHON_EXECUTABLE ${Python_EXECUTABLE} PARENT_SCOPE)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_DIR
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/backreel)
backreel_glob(sources src/*.cpp)
nanobind_add_module(backreel_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
backreel_strict(backreel_python)
target_link_libraries(backreel_python PRIVATE backreel::reference backreel_private_headers checker dlpack::dlpack)
target_precompile_headers(backreel_python PRIVATE src/keywords.h)
# The CUDA runtime inside it must not stand in for another library's.
target_link_options(backreel_python PRIVATE LINKER:--exclude-libs,ALL)
# One process can hold only one cuBLAS, so that of NVIDIA's wheels, which PyTorch uses, comes first.
set_target_properties(backreel_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                      INSTALL_RPATH "$ORIGIN/../nvidia/cu13/lib;$ORIGIN/../nvidia/cublas/lib"
                      INSTALL_RPATH_USE_LINK_PATH ON)

set(stubs __init__.pyi _checkpoints.pyi _checks.pyi _reference.pyi _torch_kernels.pyi)
list(TRANSFORM stubs PREPEND ${package}/_core/)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/backreel backreel/*.py backreel/py.typed backreel/torch)
file(MAKE_DIRECTORY ${package})
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/backreel/${module} ${package}/${module} SYMBOLIC)
endforeach()
nanobind_add_stub(backreel_python_stubs MODULE backreel._core RECURSIVE INCLUDE_PRIVATE OUTPUT ${stubs} OUTPUT_PATH ${package}
                  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt
                  DEPENDS backreel_python stub_patterns.txt)

if(SKBUILD)
  install(TARGETS backreel_python LIBRARY DESTINATION backreel COMPONENT python)
  install(FILES ${stubs} DESTINATION backreel/_core COMPONENT python)
endif()

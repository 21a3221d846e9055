# A new family of ops needs no line here.
backreel_glob(sources */*.cpp)
list(FILTER sources EXCLUDE REGEX "/reference/[^/]*$")
backreel_module(backreel_ops ${sources})
target_include_directories(backreel_ops PRIVATE include ../autograd/include)
backreel_public_headers(backreel)

backreel_glob(sources */cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "_simd[.]cpp$")
backreel_module(backreel_cpu_kernels ${sources})

# These are compiled once for each vector level. See core/cpu/simd/level.h.
backreel_glob(sources */cpu/*_simd.cpp)
set(vector_levels portable)
if(BACKREEL_IS_X86_64)
  list(APPEND vector_levels avx2 avx512)
endif()
foreach(level ${vector_levels})
  string(TOUPPER ${level} level_in_capitals)
  backreel_module(backreel_${level}_kernels ${sources})
  target_compile_definitions(backreel_${level}_kernels PRIVATE BACKREEL_FOR_${level_in_capitals})
endforeach()

add_subdirectory(reference)

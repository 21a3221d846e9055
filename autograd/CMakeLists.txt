backreel_glob(sources *.cpp */*.cpp)
backreel_module(backreel_autograd ${sources})
target_include_directories(backreel_autograd PRIVATE include)
backreel_public_headers(backreel)

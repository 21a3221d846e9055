add_library(backreel_autograd_headers INTERFACE)
target_include_directories(backreel_autograd_headers INTERFACE include .)
target_link_libraries(backreel_autograd_headers INTERFACE backreel_core_headers)

backreel_module(backreel_autograd
  backward.cpp claim.cpp context.cpp grad_mode.cpp in_place.cpp leaf.cpp leaf_gradient.cpp print_tape.cpp record.cpp
  sum_so_far.cpp tape.cpp
  capture.cpp captured_grads.cpp checkpoint.cpp
  check.cpp compare_with_cpu.cpp comparison.cpp finite_differences.cpp gradcheck.cpp magnitudes.cpp
  simulated_rounding.cpp trial.cpp)
target_link_libraries(backreel_autograd PRIVATE backreel_autograd_headers)
backreel_keep_small(print_tape.cpp)
backreel_public_headers(backreel)

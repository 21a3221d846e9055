// Checks and times the library's ops through their public calls. See docs/guide/benchmarking.md.
#include <iostream>

#include "bench/harness/program.h"

int main(int argc, char** argv) {
  return bench::run_program({argv + 1, argv + argc}, {.in = std::cin, .out = std::cout, .err = std::cerr});
}

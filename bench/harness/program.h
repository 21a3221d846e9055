#pragma once

#include <iosfwd>

#include "bench/harness/flags.h"

namespace bench {

struct Console {
  std::istream& in;
  std::ostream& out;
  std::ostream& err;
};

// Checks, times and reports each case. One that is wrong or too large is reported, and the rest still run.
// Returns whether all were timed.
bool run_cases(const std::vector<Case>& cases, Machine& machine, const Flags& flags, const Console& console);

// The whole program, from its arguments to its exit status.
int run_program(const Names& arguments, const Console& console);

}  // namespace bench

#pragma once

#include <iosfwd>
#include <string>
#include <vector>

namespace checker {

// Returns the exit status: 0 if all agrees, 1 for a mismatch, and 2 for bad input.
int run(const std::vector<std::string>& arguments, std::ostream& out, std::ostream& errors);

}  // namespace checker

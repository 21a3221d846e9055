#pragma once

#include <backreel/tensor.h>

#include <doctest/doctest.h>

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

// The tests in this folder are a user's program: they use every public declaration, and nothing else of ours.
// Add to them freely, but never change a released call: if it no longer compiles, the API has broken.

namespace br = backreel;

using Values = std::vector<double>;

inline Values values(const br::Tensor& tensor) { return tensor.to_vector<double>(); }

std::string text(const auto& value) {
  std::ostringstream out;
  out << value;
  return out.str();
}

inline bool mentions(std::string_view whole, std::string_view part) {
  return whole.find(part) != std::string_view::npos;
}

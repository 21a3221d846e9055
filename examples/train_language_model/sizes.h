#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lm {

// A model's dimensions, and how it is trained.
struct Size {
  std::int64_t width, layers, experts, hidden;
  std::int64_t batch, length;
  std::int64_t steps;
  double rate;
};

inline std::map<std::string, Size> named_sizes() {
  // clang-format off
  return {
      //         width  layers  experts  hidden  batch  length  steps  rate
      {"tiny",  {   96,      4,       4,    192,    16,     64,   600, 6e-3}},
      {"small", {  256,      6,       8,    512,    32,    128,  1500, 3e-3}},
      {"large", { 1024,      8,      32,   1024,    16,   1024,   100, 1e-3}},
  };
  // clang-format on
}

}  // namespace lm

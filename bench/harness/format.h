#pragma once

#include <sstream>

#include "bench/harness/benchmark.h"

namespace bench {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

template <class List>
std::string joined(const List& items, std::string_view separator) {
  std::string all;
  for (const auto& item : items) all += text(all.empty() ? "" : separator, item);
  return all;
}

// Such as "mixtral even bf16 trans-b".
inline std::string label(const Case& c) {
  return text(c.name, ' ', c.variant, ' ', c.dtype, c.switches.empty() ? "" : " ", joined(c.switches, " "));
}

inline std::string full_label(const Case& c) {
  return text(c.benchmark->name, ' ', label(c), ' ', joined(c.shape, "x"));
}

}  // namespace bench

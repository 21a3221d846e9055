#pragma once

#include <iosfwd>
#include <optional>

#include "bench/harness/measure.h"
#include "bench/harness/selection.h"

namespace bench {

struct Flags {
  Selection selection = {};
  std::string device = "auto";
  std::uint64_t seed = 0;
  TimingBudget budget = {};
  std::optional<std::string> json_path = {};
  bool list = false;
  bool peer = false;
};

// Nothing if only help was asked for, which goes to `out`. Throws on a bad flag.
std::optional<Flags> parse_flags(const Names& arguments, std::ostream& out);

}  // namespace bench

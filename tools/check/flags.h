#pragma once

#include <backreel/dtype.h>
#include <backreel/files.h>
#include <backreel/knn.h>
#include <backreel/moe.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

namespace checker {

struct Flags {
  // Prints its findings, and returns whether all agreed.
  using Command = bool (*)(const Flags&, std::ostream&);

  Command command = nullptr;
  std::string path, expected_path;
  // In place of what those paths hold, which are then only names for messages.
  std::optional<backreel::TensorMap> tensors, expected_tensors;

  std::optional<backreel::DType> precision;
  bool is_tf32 = false;  // Which has the digits of f16, and the range of f32.
  std::optional<double> rtol, atol;
  bool strict = false;
  bool json = false;

  bool trans_b = false;
  backreel::ExpertActivation activation = backreel::ExpertActivation::swiglu;
  bool transposed = false;
  std::optional<double> scale;
  std::optional<std::int64_t> k;
  int dim = -1;
  bool smallest = false, unsorted = false;
  backreel::Metric metric = backreel::Metric::euclidean;
  bool exclude_self = false;
};

// Nothing if only help was asked for, which goes to `out`. Throws, with the reason, on a bad flag.
std::optional<Flags> parse_flags(const std::vector<std::string>& arguments, std::ostream& out);

}  // namespace checker

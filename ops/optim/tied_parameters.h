#pragma once

#include <set>

#include "core/files/safetensors_reader.h"

namespace backreel::detail {

// The parameters that share memory, as tied weights and views do, or whose elements repeat. A file need give
// each element only once, and must not give it two values.
class TiedParameters {
 public:
  TiedParameters(const SafetensorsReader& file, const TensorMap& parameters);

  // Those that the file lacks, and whose elements all belong to others that it has.
  std::set<std::string> filled_by_others() const;
  // Throws unless the file's values agree. Returns the names that need not be read, as they repeat another.
  std::set<std::string> check_agreement(const FileChecks& check) const;

 private:
  const SafetensorsReader& file_;
  std::vector<TensorMap> groups_;
};

}  // namespace backreel::detail

#pragma once

#include <set>

#include "core/files/safetensors_reader.h"

// The parameters that share memory, as tied weights and views do, or whose elements repeat. A file need give
// each element only once, and must not give it two values.
namespace backreel::detail {

// Those that the file lacks, and whose elements all belong to others that it has.
std::set<std::string> filled_through_ties(const SafetensorsReader& file, const TensorMap& parameters);

// Throws unless the file's values agree. Returns the names that need not be read, as they repeat another.
std::set<std::string> check_ties_agree(const FileChecks& check, const SafetensorsReader& file,
                                       const TensorMap& parameters);

}  // namespace backreel::detail

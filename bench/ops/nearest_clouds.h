#pragma once

#include <backreel/creation.h>

#include "bench/harness/benchmark.h"

// The data of each variant of the searches.
namespace bench {

struct Clouds {
  br::Tensor x, y;
};

// Like real data.
Names usual_cloud_variants();
// Near ties, which the filter cannot rule out, and extreme values.
Names hard_cloud_variants();
Names all_cloud_variants();

// Derives the variant from normally distributed points, which it may overwrite.
Clouds make_variant(const std::string& variant, const Clouds& normal);

}  // namespace bench

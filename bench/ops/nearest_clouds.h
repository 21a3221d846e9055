#pragma once

#include <backreel/creation.h>

#include "bench/harness/benchmark.h"

// The data of each variant of `nearest`.
namespace bench {

struct Clouds {
  br::Tensor x, y;
};

// What real data is like.
Names usual_cloud_variants();
// What leaves a filter little to rule out, or strains its arithmetic.
Names hard_cloud_variants();

// From clouds of normal points, which it may write to.
Clouds make_variant(const std::string& variant, const Clouds& normal);

}  // namespace bench

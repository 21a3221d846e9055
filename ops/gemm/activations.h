#pragma once

#include <variant>

#include "ops/elementwise/unary_functions.h"

namespace backreel::detail {

struct Identity {};

// What an epilogue applies to each rounded result, so that it gives the bits of the separate op. The CPU's
// and Hopper's epilogues are instantiated for each. To add one, list its function here, name it in
// backreel::Activation, and pair the two in ops/gemm/gmm.cpp.
using FusedActivation = std::variant<Identity, unary::Relu, unary::SquaredRelu>;

}  // namespace backreel::detail

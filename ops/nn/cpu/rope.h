#pragma once

#include "core/cpu/vector_level.h"
#include "ops/common/range.h"
#include "ops/nn/rope_params.h"

// The CPU kernel of rope, for a range of tokens. `frequencies` has RopeParams::frequency of each pair.
namespace backreel::detail::cpu {

void rotate_tokens(Portable, const RopeParams& params, const double* frequencies, Range tokens);
void rotate_tokens(Avx2, const RopeParams& params, const double* frequencies, Range tokens);
void rotate_tokens(Avx512, const RopeParams& params, const double* frequencies, Range tokens);

}  // namespace backreel::detail::cpu

#pragma once

#include "core/cpu/vector_level.h"
#include "ops/topk/topk_params.h"

// The CPU's top-k kernel, for a range of rows, at each vector level.
namespace backreel::detail::cpu {

// How many interleaved rows one pass can deinterleave.
constexpr int64_t kMaxRowsCopied = 16;

void select_by_filter(Portable, const TopKParams& params, Range rows);
void select_by_filter(Avx2, const TopKParams& params, Range rows);
void select_by_filter(Avx512, const TopKParams& params, Range rows);

}  // namespace backreel::detail::cpu

#pragma once

#include "core/cpu/vector_level.h"
#include "ops/topk/topk_params.h"

// The CPU's two top-k kernels. Each takes a range of rows.
namespace backreel::detail::cpu {

// With more, the filter's candidates would not fit in a thread's scratch memory.
constexpr int64_t kMaxFilteredK = 65536;

// How many interleaved rows one pass can deinterleave.
constexpr int64_t kMaxRowsCopied = 16;

void select_by_filter(Portable, const TopKParams& params, Range rows);
void select_by_filter(Avx2, const TopKParams& params, Range rows);
void select_by_filter(Avx512, const TopKParams& params, Range rows);

// For any k, with no scratch memory.
void select_by_radix(const TopKParams& params, Range rows);

}  // namespace backreel::detail::cpu

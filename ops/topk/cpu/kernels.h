#pragma once

#include "core/cpu/vector_level.h"
#include "ops/topk/topk_params.h"

// The CPU's two ways to select. Each answers the rows in a range.
namespace backreel::detail::cpu {

// With more, the filter's candidates would not fit in a thread's scratch memory.
constexpr int64_t kMaxFilteredK = 65536;

// Up to this many rows whose scores are interleaved are copied apart in one pass.
constexpr int64_t kBundledRows = 16;

void select_by_filter(Portable, const TopKParams& params, Range rows);
void select_by_filter(Avx2, const TopKParams& params, Range rows);
void select_by_filter(Avx512, const TopKParams& params, Range rows);

// For any k, with no scratch memory.
void select_by_radix(const TopKParams& params, Range rows);

}  // namespace backreel::detail::cpu

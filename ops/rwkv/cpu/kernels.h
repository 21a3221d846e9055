#pragma once

#include "core/cpu/tasks.h"
#include "core/cpu/vector_level.h"
#include "ops/rwkv/rwkv7_params.h"

// One thread's share of rwkv7, where a task is one head of one sequence. `backward` is null in the forward
// pass.
namespace backreel::detail::cpu {

void run_rwkv7_heads(Portable, const Rwkv7Params& params, const Rwkv7BackwardParams* backward, Tasks& tasks);
void run_rwkv7_heads(Avx2, const Rwkv7Params& params, const Rwkv7BackwardParams* backward, Tasks& tasks);
void run_rwkv7_heads(Avx512, const Rwkv7Params& params, const Rwkv7BackwardParams* backward, Tasks& tasks);

}  // namespace backreel::detail::cpu

#pragma once

#include "ops/rwkv/rwkv7_params.h"

// Every kernel checks the boundaries, and stays in bounds if they are bad. choice.h says which cases each
// takes. Both passes get the same choice, so a kernel may keep chunk_states in its own order.
namespace backreel::detail::gpu {

// A token at a time, with the state in global memory.
void launch_plain_rwkv7(Gpu device, const Rwkv7Params& params);
void launch_plain_rwkv7(Gpu device, const Rwkv7BackwardParams& params);

// A token at a time, with the state in registers.
void launch_recurrent_rwkv7(Gpu device, const Rwkv7Params& params);
void launch_recurrent_rwkv7(Gpu device, const Rwkv7BackwardParams& params);

// A chunk at a time, on Hopper's tensor cores.
void launch_sm90_rwkv7(Gpu device, const Rwkv7Params& params);
void launch_sm90_rwkv7(Gpu device, const Rwkv7BackwardParams& params);

}  // namespace backreel::detail::gpu

#pragma once

#include "ops/rwkv/rwkv7_params.h"

// Every kernel checks the boundaries, and stays in bounds if they are bad.
namespace backreel::detail::gpu {

// The recurrence, a token at a time, for any dtype and widths.
void launch_plain_rwkv7(Gpu device, const Rwkv7Params& params);
void launch_plain_rwkv7(Gpu device, const Rwkv7BackwardParams& params);

}  // namespace backreel::detail::gpu

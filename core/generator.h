#pragma once

#include "random_kernel.h"

namespace backreel::detail {

// For running a function again with the same random numbers.
GeneratorState generator_state();
void set_generator_state(GeneratorState state);

}  // namespace backreel::detail

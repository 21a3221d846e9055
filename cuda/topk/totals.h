#pragma once

#include <cstdint>

namespace backreel::detail::gpu::selection {

// Of a sum over threads, or over teams of them: the part from those before this one, and the whole.
struct Totals {
  uint32_t earlier, all;
};

}  // namespace backreel::detail::gpu::selection

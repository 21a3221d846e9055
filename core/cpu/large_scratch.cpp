#include "core/cpu/large_scratch.h"

#include "core/runtime/runtime.h"

namespace backreel::detail::cpu {

LargeScratch::LargeScratch(int64_t bytes)
    : data_(bytes <= Scratch::kMaxBytes / 2 ? scratch_.take<std::byte>(bytes)
                                            : buffer_.emplace(cpu_runtime().allocator(), bytes).data()) {}

}  // namespace backreel::detail::cpu

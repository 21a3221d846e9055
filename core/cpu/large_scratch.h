#pragma once

#include <cstdint>
#include <optional>

#include "core/cpu/scratch.h"
#include "core/runtime/buffer.h"

namespace backreel::detail::cpu {

// One uninitialised block of any size. It is scratch memory if it leaves half of that free. Otherwise it is
// the allocator's, which keeps its blocks: fresh pages from the heap would cost more than a pass over them.
class LargeScratch {
 public:
  explicit LargeScratch(int64_t bytes);

  void* data() const { return data_; }

 private:
  Scratch scratch_;
  std::optional<Buffer> buffer_;
  void* data_;
};

}  // namespace backreel::detail::cpu

#pragma once

#include <backreel/tensor.h>

#include <memory>
#include <optional>

#include "core/tensor/checks.h"

namespace backreel::detail {

struct Borrowed {
  void* data;
  DType dtype;
  Shape shape;
  std::optional<Shape> strides;
  Device device;
  bool is_read_only = false;
};

// from_blob, for a caller that knows where the memory is. `owner` is dropped with the last view, and must see
// to it that no kernel still uses the memory.
Tensor borrow(const Checks& check, const Borrowed& memory, std::shared_ptr<void> owner);

// Blocks until the device has run all that is queued. It leaves a kernel's fault for the next blocking call.
void wait_for_queued_work(Device device) noexcept;

}  // namespace backreel::detail

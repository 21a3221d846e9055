#pragma once

#include <backreel/tensor.h>

#include <cstddef>
#include <functional>
#include <memory>

namespace backreel {

/// What another framework, such as PyTorch, lends to a call of run_in_framework().
struct Framework {
  Device device = Device::cpu();  ///< Where the work runs.
  /// A GPU's stream, which may be capturing a CUDA graph. Null is the legacy default stream.
  CUstream_st* stream = nullptr;
  /// Gives memory on the device, aligned to 256 bytes, or null if there is none. Kernels on `stream` may
  /// still be using it when it is dropped. Without this function, a CPU call uses backreel's own allocator.
  std::function<std::shared_ptr<void>(std::size_t bytes)> allocate = {};
};

/// Calls `work` with the framework's stream and allocator in place of the device's own, and leaves each of
/// its results in the output at the same position. An undefined output discards its result, and an undefined
/// result zeroes its output. A kernel writes straight to an output that is dense and aligned to 64 bytes.
///
/// It does not wait. A bad index that a kernel finds is thrown by a later call of this or of synchronize().
void run_in_framework(const Framework& framework, const Tensors& outputs,
                      const std::function<Tensors()>& work);

}  // namespace backreel

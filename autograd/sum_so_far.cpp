#include "sum_so_far.h"

#include <atomic>
#include <utility>

#include "apply.h"
#include "copy_kernel.h"
#include "tensor_impl.h"

namespace backreel::detail {

bool is_spare(const Tensor& tensor) {
  const TensorImpl& impl = TensorImpl::of(tensor);
  const bool spare = TensorImpl::is_sole_owner(tensor) && impl.contiguous &&
                     static_cast<size_t>(impl.elements) * element_size(impl.dtype) == impl.storage->bytes;
  // Reading a count orders nothing, and another thread's last reads must come before our write.
#ifdef __SANITIZE_THREAD__
  if (spare) static_cast<void>(std::pair{tensor, impl.storage});  // It cannot see a fence.
#else
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  return spare;
}

Tensor spare_or_new(const Tensor& tensor) {
  return is_spare(tensor) ? tensor : allocate_like(tensor, tensor.shape());
}

void accumulate(Tensor& total, Tensor addend) {
  if (!total.defined()) {
    total = std::move(addend);
    return;
  }
  const AddFloats add{total.dtype()};
  if (is_spare(total)) return map_into(total, add, total, addend);
  Tensor sum = spare_or_new(addend);
  map_into(sum, add, total, addend);
  total = std::move(sum);
}

}  // namespace backreel::detail

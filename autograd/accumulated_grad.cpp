#include "autograd/accumulated_grad.h"

#include <atomic>
#include <utility>

#include "core/kernels/copy.h"
#include "core/tensor/apply.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {

bool is_reusable(const Tensor& tensor) {
  const TensorImpl& impl = TensorImpl::of(tensor);
  const bool reusable = TensorImpl::is_sole_owner(tensor) && impl.contiguous &&
                        static_cast<size_t>(impl.elements) * element_size(impl.dtype) == impl.storage->bytes;
  // Reading a reference count orders nothing, and another thread's last reads must come before our write.
#ifdef __SANITIZE_THREAD__
  if (reusable) static_cast<void>(std::pair{tensor, impl.storage});  // ThreadSanitizer cannot see a fence.
#else
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  return reusable;
}

Tensor reuse_or_allocate(const Tensor& tensor) {
  return is_reusable(tensor) ? tensor : allocate_like(tensor, tensor.shape());
}

void add_into(const Tensor& out, const Tensor& total, const Tensor& addend) {
  if (addend.dtype() == total.dtype()) return map_into(out, AddFloats{total.dtype()}, total, addend);
  map_into(out, UpdateWideSum{UpdateWideSum::By::adding, addend.dtype()}, total, addend);
}

void accumulate(Tensor& total, Tensor addend, DType dtype) {
  if (!total.defined()) {
    total = std::move(addend);
    return;
  }
  if (total.dtype() != dtype) total = copy_of(total, dtype, total.device());
  if (is_reusable(total)) return add_into(total, total, addend);
  Tensor sum = addend.dtype() == dtype ? reuse_or_allocate(addend) : allocate_like(total, total.shape());
  add_into(sum, total, addend);
  total = std::move(sum);
}

}  // namespace backreel::detail

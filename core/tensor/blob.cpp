#include <backreel/blob.h>

#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/borrow.h"
#include "core/tensor/checks.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

// Calls the user's deleter, once the queued kernels are done with the memory.
struct ExternalMemory {
  ExternalMemory(void* data, Device device) : data(data), device(device) {}
  ExternalMemory(const ExternalMemory&) = delete;
  ExternalMemory& operator=(const ExternalMemory&) = delete;
  ~ExternalMemory() {
    if (!deleter) return;
    wait_for_queued_work(device);
    deleter(data);
  }

  void* data;
  Device device;
  std::function<void(void*)> deleter;
};

struct ExternalStorage : Storage {
  ExternalStorage(const Borrowed& memory, size_t bytes, std::shared_ptr<void> owner)
      : Storage(memory.device, bytes, memory.data, 0), owner(std::move(owner)) {
    is_external = true;
    is_read_only = memory.is_read_only;
  }
  ~ExternalStorage() {
    if (Capture* capture = Capture::in_progress()) capture->keep_while_capturing(std::move(owner));
  }

  std::shared_ptr<void> owner;
};

Shape checked_strides(const Checks& check, const Shape& shape, const std::optional<Shape>& given) {
  Shape strides = dense_strides(shape);
  if (!given) return strides;
  check.that(given->size() == shape.size(), "shape ", shape, " needs ", shape.size(),
             " strides, but they are ", *given);
  constexpr int64_t kMaxSpan = int64_t{1} << 60;
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    // Other libraries leave arbitrary values in strides that are never used.
    if (shape[axis] == 1 || element_count(shape) == 0) continue;
    strides[axis] = (*given)[axis];
    check.that(strides[axis] >= 0, "strides must not be negative, but are ", *given,
               ". Make a copy in forward order first");
    check.that(strides[axis] < (kMaxSpan - span) / (shape[axis] - 1), "strides ", *given, " of shape ", shape,
               " overflow: a tensor spans fewer than 2^60 elements");
    span += (shape[axis] - 1) * strides[axis];
  }
  return strides;
}

}  // namespace

void detail::wait_for_queued_work(Device device) noexcept try {
  try {
    if (const std::unique_ptr<Event> last_use = runtime(device).now()) last_use->wait();
  } catch (const std::bad_alloc&) {
    runtime(device).synchronize();  // It needs no memory, but consumes any pending kernel fault.
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  // The GPU is broken or the program is ending, so no kernel is left to wait for.
}

Tensor detail::borrow(const Checks& check, const Borrowed& memory, std::shared_ptr<void> owner) {
  const auto& [data, dtype, shape, given_strides, device, is_read_only] = memory;
  refuse_setting_in_capture(check.op());
  check.size(shape);
  const Shape strides = checked_strides(check, shape, given_strides);
  const size_t bytes = elements_spanned(shape, strides) * element_size(dtype);
  if (bytes > 0) {
    check.that(data != nullptr, "the pointer is null, but the shape is ", shape);
    check.that(reinterpret_cast<uintptr_t>(data) % element_size(dtype) == 0, "a pointer to ", dtype,
               " must be aligned to ", element_size(dtype), " bytes, but is ", data);
  }
  std::shared_ptr<Storage> storage = std::make_shared<ExternalStorage>(memory, bytes, std::move(owner));
  StorageObserver::notify(&StorageObserver::made, storage);
  return TensorImpl::make_tensor(std::make_shared<TensorImpl>(std::move(storage), 0, shape, strides, dtype));
}

Tensor from_blob(void* data, DType dtype, const Shape& shape, const BlobOptions& options) {
  constexpr Checks check("from_blob");
  const auto memory = std::make_shared<ExternalMemory>(data, options.device);
  Tensor result = borrow(check, {data, dtype, shape, options.strides, options.device}, memory);
  check.that(result.numel() == 0 || runtime(options.device).can_reach(data),
             "the pointer is not to memory of ", options.device);
  // Last, so that a failure leaves the memory with the caller.
  memory->deleter = options.deleter;
  return result;
}

}  // namespace backreel

#include <backreel/tensor.h>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/runtime/guest.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/integer_range.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace detail {
namespace {

// For a few elements on the CPU, the allocator's lock and lookups would cost more than the op does.
struct InlineBuffer {
  static constexpr size_t kBytes = 256;
  static constexpr size_t kAlignment = 64;

  void* start() { return &space[-reinterpret_cast<uintptr_t>(space.data()) % kAlignment]; }

  std::array<std::byte, kBytes + kAlignment - 1> space;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a member would be made only after the Storage that needs it.
struct SmallStorage : InlineBuffer, Storage {
  explicit SmallStorage(size_t bytes) : Storage(Device::cpu(), bytes, start(), bytes) {}
};

std::shared_ptr<Storage> new_storage(Device device, size_t bytes, Fit fit) {
  if (device.is_cpu() && bytes > 0 && bytes <= InlineBuffer::kBytes && !memory_debug()) {
    return std::make_shared<SmallStorage>(bytes);
  }
  return std::make_shared<Storage>(device, bytes, fit);
}

void read(const char* op, const Tensor& tensor, HostType type, void* host) {
  refuse_waiting_in_capture(op, tensor.device());
  const Span span(op);
  if (is_integer(type.dtype)) return read_integers(Checks(op), tensor, type, host);
  download(host, dense(tensor, type.dtype));
}

}  // namespace

Storage::Storage(Device device, size_t bytes, Fit fit)
    : device(device), bytes(bytes), buffer(runtime(device).allocator(), bytes, fit) {}

Storage::Storage(Device device, size_t bytes, void* memory, size_t counted_bytes)
    : device(device), bytes(bytes), buffer(runtime(device).allocator(), counted_bytes, memory) {}

TensorImpl::TensorImpl(std::shared_ptr<Storage> storage, int64_t offset, const Shape& shape,
                       const Shape& strides, DType dtype)
    : storage(std::move(storage)),
      offset(offset),
      elements(element_count(shape)),
      dtype(dtype),
      contiguous(is_dense(shape, strides)),
      shape(shape),
      strides(strides) {}

void TensorImpl::throw_undefined() {
  Checks("Tensor").fail("this call needs a tensor, but the handle is undefined", kWhyUndefined);
}

Tensor TensorImpl::make_tensor(std::shared_ptr<TensorImpl> impl) {
  Tensor tensor;
  tensor.impl_ = std::move(impl);
  return tensor;
}

Tensor allocate(const Shape& shape, DType dtype, Device device, Fit fit) {
  Checks("allocate").size(shape);
  const size_t bytes = static_cast<size_t>(element_count(shape)) * element_size(dtype);
  Guest* const guest = Guest::of_this_thread;
  std::shared_ptr<Storage> storage = guest != nullptr ? guest->offer(shape, dtype, device) : nullptr;
  if (!storage) storage = new_storage(device, bytes, fit);
  StorageObserver::notify(&StorageObserver::made, storage);
  return TensorImpl::make_tensor(
      std::make_shared<TensorImpl>(std::move(storage), 0, shape, dense_strides(shape), dtype));
}

Tensor allocate_like(const Tensor& like, const Shape& shape) {
  return allocate(shape, like.dtype(), like.device());
}

Tensor view_of(const Tensor& base, const Shape& shape, const Shape& strides, int64_t shift) {
  const TensorImpl& impl = TensorImpl::of(base);
  // An empty view stays at the start, so that its pointer never leaves the buffer.
  const int64_t offset = element_count(shape) == 0 ? 0 : impl.offset + shift;
  return TensorImpl::make_tensor(
      std::make_shared<TensorImpl>(impl.storage, offset, shape, strides, impl.dtype));
}

Tensor narrow(const Tensor& base, int axis, int64_t start, int64_t length) {
  return view_of(base, with_size(base.shape(), axis, length), base.strides(), start * base.strides()[axis]);
}

bool repeats_elements(const Tensor& tensor) {
  return !tensor.is_contiguous() && !has_nested_axes(tensor.shape(), tensor.strides());
}

// By address, since two storages may cover the same memory of a user's.
bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0) return false;
  const auto address = [](const TensorImpl& impl, int64_t element) {
    return reinterpret_cast<uintptr_t>(impl.storage->buffer.data()) +
           ((impl.offset + element) * element_size(impl.dtype));
  };
  const auto ends_before = [&](const TensorImpl& earlier, const TensorImpl& later) {
    return address(earlier, elements_spanned(earlier.shape, earlier.strides)) <= address(later, 0);
  };
  const TensorImpl& x = TensorImpl::of(a);
  const TensorImpl& y = TensorImpl::of(b);
  return !ends_before(x, y) && !ends_before(y, x);
}

void mark_written(const Tensor& tensor) {
  Storage& storage = *TensorImpl::of(tensor).storage;
  Checks("write").that(!storage.is_read_only, about(tensor), " is in read-only memory. Write to a clone()");
  StorageObserver::notify(&StorageObserver::written, tensor);
  ++storage.version;
}

}  // namespace detail

using namespace detail;

const Shape& Tensor::shape() const { return TensorImpl::of(*this).shape; }
const Shape& Tensor::strides() const { return TensorImpl::of(*this).strides; }
int Tensor::dim() const { return static_cast<int>(shape().size()); }
int64_t Tensor::size(int dim) const {
  // Checks::axis would report the dim to activation checkpointing, but this is not an op.
  if (!defined() || dim < -this->dim() || dim >= this->dim()) Checks("size").axis(dim, *this);
  return shape()[dim < 0 ? dim + this->dim() : dim];
}
int64_t Tensor::numel() const { return TensorImpl::of(*this).elements; }
DType Tensor::dtype() const { return TensorImpl::of(*this).dtype; }
Device Tensor::device() const { return TensorImpl::of(*this).storage->device; }
bool Tensor::is_contiguous() const { return TensorImpl::of(*this).contiguous; }
bool Tensor::requires_grad() const {
  if (!defined()) return false;
  StorageObserver::notify(&StorageObserver::asked_if_tracked, *this);
  return impl_->requires_grad;
}

Tensor Tensor::detach() const { return defined() ? view_of(*this, shape(), strides()) : Tensor{}; }

void* Tensor::raw_data() const { return TensorImpl::data_of(*this); }

void* Tensor::data_as(DType dtype) const {
  Checks("data").that(defined() && dtype == this->dtype(), "the element type asked for is ", dtype,
                      ", but the tensor is ", about(*this));
  return raw_data();
}

void Tensor::read_all(void* host, HostType type) const { detail::read("to_vector", *this, type, host); }

void Tensor::read_item(void* host, HostType type) const {
  Checks("item").that(defined() && numel() == 1, "the tensor must have one element, but is ", about(*this));
  detail::read("item", *this, type, host);
}

}  // namespace backreel

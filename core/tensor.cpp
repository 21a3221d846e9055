#include <backreel/tensor.h>

#include "backends.h"
#include "capture.h"
#include "checks.h"
#include "copy.h"
#include "layout.h"
#include "span.h"
#include "storage_observer.h"
#include "tensor_impl.h"

namespace backreel {
namespace detail {
namespace {

// For a few elements on the CPU, the allocator's lock and lookups would cost more than the op does.
struct Room {
  static constexpr size_t kBytes = 256;
  static constexpr size_t kAlignment = 64;

  void* start() { return &space[-reinterpret_cast<uintptr_t>(space.data()) % kAlignment]; }

  std::array<std::byte, kBytes + kAlignment - 1> space;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a member would be made only after the Storage that needs it.
struct SmallStorage : Room, Storage {
  explicit SmallStorage(size_t bytes) : Storage(Device::cpu(), bytes, start()) {}
};

std::shared_ptr<Storage> new_storage(Device device, size_t bytes) {
  if (device.is_cpu() && bytes > 0 && bytes <= Room::kBytes && !memory_debug()) {
    return std::make_shared<SmallStorage>(bytes);
  }
  return std::make_shared<Storage>(device, bytes);
}

void read(const char* op, const Tensor& tensor, DType dtype, void* host) {
  refuse_waiting_in_capture(op, tensor.device());
  const Span span(op);
  download(host, dense(tensor, dtype));
}

}  // namespace

Storage::Storage(Device device, size_t bytes, void* room)
    : device(device), bytes(bytes), buffer(runtime(device).allocator(), bytes, room) {}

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
  Checks("Tensor").fail("this call needs a tensor, but the handle is undefined");
}

Tensor TensorImpl::make_tensor(std::shared_ptr<TensorImpl> impl) {
  Tensor tensor;
  tensor.impl_ = std::move(impl);
  return tensor;
}

Tensor allocate(const Shape& shape, DType dtype, Device device) {
  Checks("allocate").size(shape);
  const size_t bytes = static_cast<size_t>(element_count(shape)) * element_size(dtype);
  std::shared_ptr<Storage> storage = new_storage(device, bytes);
  StorageObserver::tell_all(&StorageObserver::made, storage);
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
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.shape()[axis] > 1 && tensor.strides()[axis] == 0) return tensor.numel() > 0;
  }
  return false;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0) return false;
  const auto ends_before = [](const TensorImpl& earlier, const TensorImpl& later) {
    int64_t last = earlier.offset;
    for (size_t axis = 0; axis < earlier.shape.size(); ++axis) {
      last += (earlier.shape[axis] - 1) * earlier.strides[axis];
    }
    return last < later.offset;
  };
  const TensorImpl& x = TensorImpl::of(a);
  const TensorImpl& y = TensorImpl::of(b);
  return x.storage == y.storage && !ends_before(x, y) && !ends_before(y, x);
}

void mark_written(const Tensor& tensor) {
  StorageObserver::tell_all(&StorageObserver::written, tensor);
  ++TensorImpl::of(tensor).storage->version;
}

}  // namespace detail

using detail::about;
using detail::Checks;
using detail::StorageObserver;
using detail::TensorImpl;

const Shape& Tensor::shape() const { return TensorImpl::of(*this).shape; }
const Shape& Tensor::strides() const { return TensorImpl::of(*this).strides; }
int Tensor::dim() const { return static_cast<int>(shape().size()); }
int64_t Tensor::size(int dim) const { return shape()[Checks("size").axis(dim, *this)]; }
int64_t Tensor::numel() const { return TensorImpl::of(*this).elements; }
DType Tensor::dtype() const { return TensorImpl::of(*this).dtype; }
Device Tensor::device() const { return TensorImpl::of(*this).storage->device; }
bool Tensor::is_contiguous() const { return TensorImpl::of(*this).contiguous; }
bool Tensor::requires_grad() const {
  if (!defined()) return false;
  StorageObserver::tell_all(&StorageObserver::asked_if_tracked, *this);
  return impl_->requires_grad;
}

Tensor Tensor::detach() const {
  Checks("detach").defined("the input", *this);
  return detail::view_of(*this, shape(), strides());
}

void* Tensor::raw_data() const {
  const TensorImpl& impl = TensorImpl::of(*this);
  StorageObserver::tell_all(&StorageObserver::used, *this);
  return impl.storage->buffer.data<std::byte>() + (impl.offset * element_size(impl.dtype));
}

void* Tensor::data_as(DType dtype) const {
  Checks("data").that(defined() && dtype == this->dtype(), "the element type asked for is ", dtype,
                      ", but the tensor is ", about(*this));
  return raw_data();
}

void Tensor::read_all(void* host, DType dtype) const { detail::read("to_vector", *this, dtype, host); }

void Tensor::read_item(void* host, DType dtype) const {
  Checks("item").that(defined() && numel() == 1, "the tensor must have one element, but is ", about(*this));
  detail::read("item", *this, dtype, host);
}

}  // namespace backreel

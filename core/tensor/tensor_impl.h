#pragma once

#include <backreel/tensor.h>

#include <atomic>
#include <memory>
#include <vector>

#include "core/runtime/allocator.h"
#include "core/tensor/storage_observer.h"

namespace backreel::detail {

struct Record;

// The memory behind a tensor and all its views.
struct Storage {
  Storage(Device device, size_t bytes, Fit fit);
  // In memory that outlives it, of which the allocator counts `counted_bytes`.
  Storage(Device device, size_t bytes, void* memory, size_t counted_bytes);

  Device device;
  size_t bytes;
  Buffer buffer;
  // Counts writes in place, so that the tape can tell when something it saved has changed.
  std::atomic<uint64_t> version = 0;
  // A graph's next replay overwrites it, so a user may only be given a copy.
  bool is_replayed = false;
  // It is a user's memory, which other storages may cover too.
  bool is_external = false;
  bool is_read_only = false;
  // For writes that are not counted: see storage_version.h.
  std::atomic<bool> was_versioned = false, is_exposed = false, copies_on_save = false;
  std::vector<uint64_t> block_hashes;  // Taken when it was exposed, if a StorageVersion was taken before.
};

// One output of a record. Core only carries it; autograd gives it meaning.
struct Edge {
  std::shared_ptr<Record> record;
  size_t output = 0;
};

struct TensorImpl {
  TensorImpl(std::shared_ptr<Storage> storage, int64_t offset, const Shape& shape, const Shape& strides,
             DType dtype);

  std::shared_ptr<Storage> storage;
  int64_t offset;  // In elements.
  int64_t elements;
  DType dtype;
  bool contiguous;
  bool requires_grad = false;
  Edge source;
  Shape shape;
  Shape strides;

  // Throws for an undefined tensor.
  static TensorImpl& of(const Tensor& tensor) {
    if (!tensor.defined()) throw_undefined();
    return *tensor.impl_;
  }
  [[noreturn]] static void throw_undefined();
  // Tensor::raw_data, for the paths that every op takes.
  static void* data_of(const Tensor& tensor) {
    const TensorImpl& impl = of(tensor);
    StorageObserver::notify(&StorageObserver::used, tensor);
    return impl.storage->buffer.data<std::byte>() + (impl.offset * element_size(impl.dtype));
  }
  static Tensor make_tensor(std::shared_ptr<TensorImpl> impl);
  static std::weak_ptr<TensorImpl> weak_handle(const Tensor& tensor) { return tensor.impl_; }
  static bool is_sole_handle(const Tensor& tensor) { return tensor.impl_.use_count() == 1; }
  // Whether nothing else can see the tensor's memory.
  static bool is_sole_owner(const Tensor& tensor) {
    const std::shared_ptr<Storage>& storage = tensor.impl_->storage;
    return is_sole_handle(tensor) && storage.use_count() == 1 && !storage->is_external;
  }
};

// Nothing below is recorded: each result is untracked.

// Dense and uninitialised.
Tensor allocate(const Shape& shape, DType dtype, Device device, Fit fit = Fit::size_class);
Tensor allocate_like(const Tensor& like, const Shape& shape);

// `shift` moves the first element.
Tensor view_of(const Tensor& base, const Shape& shape, const Shape& strides, int64_t shift = 0);
Tensor narrow(const Tensor& base, int axis, int64_t start, int64_t length);

// Whether several positions may share one element, which makes writing to them ambiguous.
bool repeats_elements(const Tensor& tensor);

// Whether their address ranges, each from its first element to its last, intersect.
bool may_overlap(const Tensor& a, const Tensor& b);

// Call it before the write, which an observer may refuse.
void mark_written(const Tensor& tensor);

}  // namespace backreel::detail

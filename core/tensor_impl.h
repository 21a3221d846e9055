#pragma once

#include <backreel/tensor.h>

#include <atomic>
#include <memory>

#include "allocator.h"

namespace backreel::detail {

struct Record;

// The memory behind a tensor and all its views.
struct Storage {
  Storage(Device device, size_t bytes);

  Device device;
  size_t bytes;
  Buffer buffer;
  // Counts writes in place, so that the tape can tell when something it saved has changed.
  std::atomic<uint64_t> version = 0;
};

// One output of a record. Core only carries it; autograd gives it meaning.
struct Edge {
  std::shared_ptr<Record> record;
  size_t output = 0;
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  int64_t offset = 0;  // In elements.
  Shape shape;
  Shape strides;
  DType dtype = f32;
  bool requires_grad = false;
  Edge source = {};

  // Throws for an undefined tensor.
  static TensorImpl& of(const Tensor& tensor);
  static Tensor make_tensor(TensorImpl impl);
  // Whether no other handle or view can see the tensor's memory.
  static bool is_sole_owner(const Tensor& tensor);
};

// Nothing below is recorded: each result is untracked.

// Dense and uninitialised.
Tensor allocate(const Shape& shape, DType dtype, Device device);
Tensor allocate_like(const Tensor& like, const Shape& shape);

// `shift` moves the first element.
Tensor view_of(const Tensor& base, const Shape& shape, const Shape& strides, int64_t shift = 0);
Tensor narrow(const Tensor& base, int axis, int64_t start, int64_t length);

// Whether several positions share one element, which makes writing to them ambiguous.
bool repeats_elements(const Tensor& tensor);

inline void mark_written(const Tensor& tensor) { ++TensorImpl::of(tensor).storage->version; }

}  // namespace backreel::detail

#pragma once

/// @file
/// Shares tensors with other libraries, through your own copy of DLPack, 0.6 or later. If that is not
/// `<dlpack/dlpack.h>`, as with libtorch's `<ATen/dlpack.h>`, include it before this header.
#if !defined(DLPACK_VERSION) && !defined(DLPACK_MAJOR_VERSION)
#include <dlpack/dlpack.h>
#endif

#include <backreel/blob.h>
#include <backreel/error.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace backreel {
namespace detail::dlpack {

// By number, since the codes for booleans and f8 have names only from releases 0.8 and 1.1.
constexpr std::uint8_t code_of(DType dtype) {
  switch (dtype) {
    case boolean: return 6;
    case f8e4m3fn: return 10;
    case f8e5m2: return 12;
    case u8: return kDLUInt;
    case bf16: return kDLBfloat;
    default: return is_floating_point(dtype) ? kDLFloat : kDLInt;
  }
}

[[noreturn]] inline void refuse(const std::string& cause) { throw Error("from_dlpack: " + cause); }

inline DType dtype_from(DLDataType type) {
  for (const DType dtype : {boolean, u8, i8, i16, i32, i64, f8e4m3fn, f8e5m2, f16, bf16, f32, f64}) {
    if (type.code == code_of(dtype) && type.bits == 8 * element_size(dtype) && type.lanes == 1) return dtype;
  }
  refuse("no dtype matches DLPack's type code " + std::to_string(type.code) + " with " +
         std::to_string(type.bits) + " bits and " + std::to_string(type.lanes) + " lanes");
}

inline Device device_from(DLDevice device) {
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged) {
    return Device::cuda(device.device_id);
  }
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu();
  refuse("the memory must be the CPU's or a CUDA GPU's, but DLPack's device type is " +
         std::to_string(device.device_type));
}

inline Tensor view(const DLTensor& source, std::function<void(void*)> deleter) {
  if (source.ndim < 0 || std::cmp_greater(source.ndim, Shape::kMaxRank)) {
    refuse("a tensor has at most 8 axes, but this one has " + std::to_string(source.ndim));
  }
  const auto axes = [&](const std::int64_t* first) { return std::vector(first, first + source.ndim); };
  BlobOptions options{.device = device_from(source.device), .deleter = std::move(deleter)};
  if (source.strides != nullptr) options.strides = axes(source.strides);
  void* first = source.data != nullptr ? static_cast<std::byte*>(source.data) + source.byte_offset : nullptr;
  return from_blob(first, dtype_from(source.dtype), axes(source.shape), options);
}

template <class Managed>
Tensor take(Managed* managed) {
  return view(managed->dl_tensor, [managed](void*) {
    if (managed->deleter != nullptr) managed->deleter(managed);
  });
}

template <class Managed>
Managed* lend(const Tensor& tensor) {
  struct Lent {
    Managed managed;
    Tensor tensor;
    Shape shape, strides;
  };
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the device is set below.
  std::unique_ptr<Lent> lent(new Lent{{}, tensor.detach(), tensor.shape(), tensor.strides()});
  const Device device = tensor.device();
  synchronize(device);
  expose(tensor);
  DLTensor& described = lent->managed.dl_tensor;
  described.data = tensor.raw_data();
  described.device = device.is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device.index()};
  described.ndim = tensor.dim();
  described.dtype = {code_of(tensor.dtype()), static_cast<std::uint8_t>(8 * element_size(tensor.dtype())), 1};
  described.shape = const_cast<std::int64_t*>(lent->shape.begin());
  described.strides = const_cast<std::int64_t*>(lent->strides.begin());
  lent->managed.manager_ctx = lent.get();
  lent->managed.deleter = [](Managed* self) { delete static_cast<Lent*>(self->manager_ctx); };
  return &lent.release()->managed;
}

}  // namespace detail::dlpack

/// Shares the elements, without their gradient, until the receiver calls the result's deleter. It waits for a
/// GPU's queued work, so that any stream may read them. Work on a stream other than the default must have
/// finished before the deleter is called.
inline DLManagedTensor* to_dlpack(const Tensor& tensor) {
  return detail::dlpack::lend<DLManagedTensor>(tensor);
}

/// Takes ownership of `managed` and shares its elements, as `from_blob` would. If this throws, you still own
/// it. GPU work that writes the elements must have finished, or be on the default stream or on cuda_stream().
inline Tensor from_dlpack(DLManagedTensor* managed) {
  if (managed == nullptr) detail::dlpack::refuse("the pointer is null");
  return detail::dlpack::take(managed);
}

#ifdef DLPACK_MAJOR_VERSION

/// `to_dlpack` for the versioned struct of DLPack 1.
inline DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  auto* managed = detail::dlpack::lend<DLManagedTensorVersioned>(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

/// `from_dlpack` for DLPack 1. A read-only tensor is copied, since a Tensor can always be written to.
inline Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  if (managed == nullptr) detail::dlpack::refuse("the pointer is null");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    detail::dlpack::refuse("the tensor is of DLPack " + std::to_string(managed->version.major) +
                           ", but the header is of " + std::to_string(DLPACK_MAJOR_VERSION));
  }
  if ((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0) return detail::dlpack::take(managed);
  Tensor copy = detail::dlpack::view(managed->dl_tensor, nullptr).clone();
  detail::dlpack::take(managed);  // Dropping it hands the memory back, once the copy is made.
  return copy;
}

#endif

}  // namespace backreel

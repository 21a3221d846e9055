#include "core/tensor/copy.h"

#include "core/kernels/copy.h"
#include "core/runtime/capture.h"
#include "core/tensor/apply.h"
#include "core/tensor/integer_range.h"
#include "core/tensor/storage_observer.h"
#include "core/tensor/tensor_impl.h"

namespace backreel::detail {
namespace {

// Between dense tensors of one shape and dtype.
void transfer(const Tensor& destination, const Tensor& source) {
  if (destination.device().is_cpu()) return download(destination.raw_data(), source);
  if (source.device().is_cpu()) return upload(destination, source.raw_data());
  const Tensor staged = allocate(source.shape(), source.dtype(), Device::cpu());
  download(staged.raw_data(), source);
  upload(destination, staged.raw_data());
}

}  // namespace

void copy_into(const Tensor& destination, const Tensor& source) {
  const bool same_device = destination.device() == source.device();
  if (!same_device && destination.is_contiguous() && destination.dtype() == source.dtype() &&
      destination.shape() == source.shape()) {
    return transfer(destination, dense(source));
  }
  check_cast(source, destination.dtype());
  Tensor local = source;
  if (!same_device) {
    local = allocate(source.shape(), source.dtype(), destination.device());
    transfer(local, dense(source));
  }
  wrap_into(destination, local);
}

void wrap_into(const Tensor& destination, const Tensor& source) {
  map_into(destination, Cast{.to = destination.dtype(), .from = source.dtype()}, source);
}

Tensor copy_of(const Tensor& source, DType dtype, Device device) {
  Tensor result = allocate(source.shape(), dtype, device);
  copy_into(result, source);
  return result;
}

Tensor dense(const Tensor& tensor) { return tensor.defined() ? dense(tensor, tensor.dtype()) : tensor; }

Tensor dense(const Tensor& tensor, DType dtype) { return dense(tensor, dtype, tensor.device()); }

Tensor dense(const Tensor& tensor, DType dtype, Device device) {
  const bool fits = tensor.dtype() == dtype && tensor.device() == device && tensor.is_contiguous();
  return fits ? tensor : copy_of(tensor, dtype, device);
}

void download(void* host, const Tensor& source) {
  refuse_waiting_in_capture("a copy to the CPU", source.device());
  const void* first = source.raw_data();
  const Submission submission(source.device());
  runtime(source.device()).download(host, first, byte_count(source));
}

void upload(const Tensor& destination, const void* host) {
  StorageObserver::notify(&StorageObserver::given,
                          std::string_view(static_cast<const char*>(host), byte_count(destination)));
  Capture* capture = Capture::in_progress();
  if (capture != nullptr && capture->device() == destination.device()) {
    return copy_into(destination, capture->constant(destination.shape(), destination.dtype(), host));
  }
  void* first = destination.raw_data();
  const Submission submission(destination.device());
  runtime(destination.device()).upload(first, host, byte_count(destination));
}

void fill(const Tensor& destination, double value) {
  notify_scalars(value);
  map_into(destination, Fill{.dtype = destination.dtype(), .value = value});
}

Tensor filled(const Shape& shape, DType dtype, Device device, double value) {
  Tensor result = allocate(shape, dtype, device);
  fill(result, value);
  return result;
}

}  // namespace backreel::detail

#include <backreel/dlpack.h>

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "python/src/arrays.h"

namespace backreel::python {
namespace {

using namespace detail;

// What a consumer holds, in the struct of either version.
struct Lent {
  Lent(const Tensor& tensor, bool is_on_another_stream)
      : shared(to_dlpack(tensor)), device(tensor.device()), is_on_another_stream(is_on_another_stream) {}
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  // Our allocator may reuse the memory at once. The consumer's stream may be gone by now, so it waits for
  // all.
  ~Lent() {
    if (is_on_another_stream) runtime(device).wait_for_all_streams();
    shared->deleter(shared);
  }

  template <class Managed>
  static void release(Managed* managed) {
    delete static_cast<Lent*>(managed->manager_ctx);
  }

  DLManagedTensor* shared;
  Device device;
  bool is_on_another_stream;
  DLManagedTensor plain{shared->dl_tensor, this, release};
  VersionedTensor versioned{{1, 0}, this, release, 0, shared->dl_tensor};
};

template <class Managed>
constexpr const char* kCapsuleName =
    std::is_same_v<Managed, VersionedTensor> ? "dltensor_versioned" : "dltensor";

// A consumer renames the capsule when it takes over the tensor.
template <class Managed>
nb::object capsule_with(std::unique_ptr<Lent> lent, Managed Lent::* member) {
  const PyObject* capsule = PyCapsule_New(&(*lent.*member), kCapsuleName<Managed>, [](PyObject* unused) {
    if (PyCapsule_IsValid(unused, kCapsuleName<Managed>) == 0) return;
    const nb::error_scope pending;
    Lent::release(static_cast<Managed*>(PyCapsule_GetPointer(unused, kCapsuleName<Managed>)));
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = lent.release();
  return nb::steal(capsule);
}

}  // namespace

DlpackPair dlpack_device(Device device) {
  return device.is_cpu() ? DlpackPair{kDLCPU, 0} : DlpackPair{kDLCUDA, device.index()};
}

nb::object to_capsule(const Tensor& tensor, std::optional<intptr_t> stream,
                      std::optional<DlpackPair> max_version, std::optional<DlpackPair> device,
                      std::optional<bool> copy) {
  const Device target = device
                            ? dlpack::device_from({static_cast<DLDeviceType>(device->first), device->second})
                            : tensor.device();
  const bool is_versioned = max_version && max_version->first >= 1;
  const bool is_read_only = TensorImpl::of(tensor).storage->is_read_only;
  const bool must_copy = target != tensor.device() || (is_read_only && !is_versioned);
  if (must_copy && copy == false) {
    throw nb::buffer_error("__dlpack__: the tensor is read-only or on another device, so it must be copied");
  }
  const bool copies = must_copy || copy == true;

  std::unique_ptr<Lent> lent;
  {
    const nb::gil_scoped_release unlocked;
    const Tensor shared = copies ? copy_of(tensor, tensor.dtype(), target) : tensor;
    copy_on_save(shared);
    lent = std::make_unique<Lent>(shared, target.is_cuda() && stream.value_or(1) != 1);
  }
  if (!is_versioned) return capsule_with(std::move(lent), &Lent::plain);
  if (copies || is_read_only) {
    lent->versioned.flags = copies ? VersionedTensor::kIsCopied : VersionedTensor::kReadOnly;
  }
  return capsule_with(std::move(lent), &Lent::versioned);
}

}  // namespace backreel::python

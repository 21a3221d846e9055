#include <backreel/dlpack.h>

#include <functional>
#include <unordered_map>

#include "core/runtime/backends.h"
#include "core/tensor/borrow.h"
#include "python/src/arrays.h"

namespace backreel::python {
namespace {

using namespace detail;
using namespace nb::literals;

constexpr Checks check("from_dlpack");

struct Producer {
  bool has_dlpack;
  const ExchangeApi* api;
  nb::handle is_neg, untyped_storage;  // PyTorch's methods, or None.
};

// A failed lookup of an attribute takes longer than all the rest of an import. The types are kept for ever.
const Producer& producer_of(nb::handle object) {
  static auto* const producers = new std::unordered_map<PyObject*, Producer>;
  const nb::handle type = object.type();
  if (const auto found = producers->find(type.ptr()); found != producers->end()) return found->second;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api != nullptr && api->version.major != 1) api = api->previous;
  // Some releases of NumPy give DLPack to their scalars, which should stay numbers.
  const bool is_number = nb::isinstance(object, nb::module_::import_("numbers").attr("Number"));
  const auto method = [&](const char* name) { return nb::getattr(type, name, nb::none()).release(); };
  const Producer producer{nb::hasattr(type, "__dlpack__") && !is_number, api, method("is_neg"),
                          method("untyped_storage")};
  return (*producers)[type.inc_ref().ptr()] = producer;
}

// Ours is a blocking stream, which CUDA keeps in order with the legacy default one.
bool is_legacy_default(CUstream_st* stream) { return reinterpret_cast<uintptr_t>(stream) <= 1; }

// Hands an array back to its library, which may then reuse or overwrite it. On a GPU our kernels must come
// first: the library's stream waits for them where we know it, and the host does elsewhere.
class Loan {
 public:
  template <class Managed>
  explicit Loan(Managed* managed)
      : give_back_([managed] {
          if (managed->deleter != nullptr) managed->deleter(managed);
        }) {}
  explicit Loan(nb::object owner)
      : give_back_([owner = owner.release()] {
          if (const nb::gil_scoped_acquire gil; gil) owner.dec_ref();
        }) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    if (device.is_cuda() && !orders_streams()) wait_without_gil();
    give_back_();
  }

  Device device = Device::cpu();
  std::optional<CUstream_st*> stream;

 private:
  bool orders_streams() const noexcept try {
    if (stream && !is_legacy_default(*stream)) {
      runtime(device).order_streams(*stream, runtime(device).stream());
    }
    return stream.has_value();
  } catch (const std::exception&) {
    return false;
  }

  // The last view may go with or without the GIL.
  void wait_without_gil() const noexcept {
    const nb::gil_scoped_acquire gil;
    if (!gil) return;
    const nb::gil_scoped_release unlocked;
    wait_for_queued_work(device);
  }

  std::function<void()> give_back_;
};

Tensor by_exchange_api(nb::handle array, const Producer& producer) {
  const ExchangeApi& api = *producer.api;
  std::shared_ptr<Loan> loan;
  Tensor tensor;
  if (api.describe != nullptr && !producer.untyped_storage.is_none()) {
    // PyTorch's `share` keeps only the tensor, whose storage `x.data = ...` would replace and free.
    DLTensor described;
    if (api.describe(array.ptr(), &described) != 0) throw nb::python_error();
    loan = std::make_shared<Loan>(producer.untyped_storage(array));
    tensor = view_of_array(described, false, loan);
  } else {
    VersionedTensor* managed = nullptr;
    if (api.share(array.ptr(), &managed) != 0) throw nb::python_error();
    loan = std::make_shared<Loan>(managed);
    tensor = view_of_array(managed->dl_tensor, (managed->flags & VersionedTensor::kReadOnly) != 0, loan);
  }
  const Device device = tensor.device();
  if (device.is_cpu()) return tensor;
  CUstream_st* const stream = current_stream(api, device);
  if (!is_legacy_default(stream)) runtime(device).order_streams(runtime(device).stream(), stream);
  loan->device = device;
  loan->stream = stream;
  return tensor;
}

nb::object capsule_of(nb::handle array) {
  const nb::object where = array.attr("__dlpack_device__")();
  const Device device =
      dlpack::device_from({static_cast<DLDeviceType>(nb::cast<int>(where[0])), nb::cast<int32_t>(where[1])});
  const nb::object stream =
      device.is_cpu() ? nb::none() : nb::cast(reinterpret_cast<intptr_t>(runtime(device).stream()));
  try {
    return array.attr("__dlpack__")("stream"_a = stream, "max_version"_a = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    // The protocol's way to find a library that has only DLPack 0.
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return array.attr("__dlpack__")("stream"_a = stream);
}

// Renaming a capsule takes over its tensor.
template <class Managed>
Managed* take_from(nb::handle capsule, const char* name, const char* used_name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  void* managed = PyCapsule_GetPointer(capsule.ptr(), name);
  PyCapsule_SetName(capsule.ptr(), used_name);
  return static_cast<Managed*>(managed);
}

Tensor by_capsule(nb::handle array) {
  const nb::object capsule = capsule_of(array);
  std::shared_ptr<Loan> loan;
  Tensor tensor;
  if (auto* managed = take_from<VersionedTensor>(capsule, "dltensor_versioned", "used_dltensor_versioned")) {
    loan = std::make_shared<Loan>(managed);
    check.that(managed->version.major == 1, "the array must be of DLPack 0 or 1, but is of ",
               managed->version.major);
    tensor = view_of_array(managed->dl_tensor, (managed->flags & VersionedTensor::kReadOnly) != 0, loan);
  } else {
    auto* plain = take_from<DLManagedTensor>(capsule, "dltensor", "used_dltensor");
    check.that(plain != nullptr, "__dlpack__ must return an unused DLPack capsule");
    loan = std::make_shared<Loan>(plain);
    tensor = view_of_array(plain->dl_tensor, false, loan);
  }
  loan->device = tensor.device();
  return tensor;
}

}  // namespace

bool has_dlpack(nb::handle object) noexcept try {
  return producer_of(object).has_dlpack;
} catch (const std::exception&) {
  return false;
}

const ExchangeApi* exchange_api_of(nb::handle object) { return producer_of(object).api; }

CUstream_st* current_stream(const ExchangeApi& api, Device device) {
  void* stream = nullptr;
  if (api.current_stream(kDLCUDA, device.index(), &stream) != 0) throw nb::python_error();
  return static_cast<CUstream_st*>(stream);
}

void refuse_lazy_negation(nb::handle array) {
  const nb::handle is_neg = producer_of(array).is_neg;
  check.that(is_neg.is_none() || !is_neg(array).is(Py_True),
             "the tensor is a lazily negated view. Call resolve_neg() on it first");
}

Tensor view_of_array(const DLTensor& described, bool is_read_only, std::shared_ptr<void> owner) {
  check.that(described.ndim >= 0 && std::cmp_less_equal(described.ndim, Shape::kMaxRank),
             "a tensor has at most 8 axes, but this one has ", described.ndim);
  const auto axes = [&](const int64_t* values) {
    Shape shape;
    for (int axis = 0; axis < described.ndim; ++axis) shape.push_back(values[axis]);
    return shape;
  };
  return borrow(
      check,
      {.data = described.data != nullptr ? static_cast<std::byte*>(described.data) + described.byte_offset
                                         : nullptr,
       .dtype = dlpack::dtype_from(described.dtype),
       .shape = axes(described.shape),
       .strides = described.strides != nullptr ? std::optional(axes(described.strides)) : std::nullopt,
       .device = dlpack::device_from(described.device),
       .is_read_only = is_read_only},
      std::move(owner));
}

Tensor to_tensor(nb::handle object) {
  if (const Tensor* own = nullptr; nb::try_cast(object, own, false) || object.is_none()) {
    return own != nullptr ? *own : Tensor{};
  }
  const Producer& producer = producer_of(object);
  if (!producer.has_dlpack) {
    nb::raise_type_error("needed a Tensor or an array that has __dlpack__, but got %s",
                         nb::inst_name(object).c_str());
  }
  refuse_lazy_negation(object);
  Tensor tensor = producer.api != nullptr ? by_exchange_api(object, producer) : by_capsule(object);
  copy_on_save(tensor);
  return tensor;
}

}  // namespace backreel::python

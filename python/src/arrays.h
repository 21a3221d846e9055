#pragma once

#include <backreel/tensor.h>

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <utility>

#include "python/src/dlpack_abi.h"

// Tensors from and to other libraries' arrays, by DLPack. Every call here needs the GIL.
namespace backreel::python {

namespace nb = nanobind;

bool has_dlpack(nb::handle object) noexcept;
// Null unless the object's library has one.
const ExchangeApi* exchange_api_of(nb::handle object);
CUstream_st* current_stream(const ExchangeApi& api, Device device);
// PyTorch negates some views lazily, which DLPack cannot say.
void refuse_lazy_negation(nb::handle array);
// Over the memory that `owner` keeps.
Tensor view_of_array(const DLTensor& described, bool is_read_only, std::shared_ptr<void> owner);

// A Tensor is itself, None is undefined, and any other array is shared. The tape saves copies of that.
Tensor to_tensor(nb::handle object);

using DlpackPair = std::pair<int, int>;
DlpackPair dlpack_device(Device device);
// The protocol's `__dlpack__`.
nb::object to_capsule(const Tensor& tensor, std::optional<intptr_t> stream,
                      std::optional<DlpackPair> max_version, std::optional<DlpackPair> device,
                      std::optional<bool> copy);

}  // namespace backreel::python

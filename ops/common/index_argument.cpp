#include "ops/common/index_argument.h"

#include "core/runtime/backends.h"
#include "core/tensor/copy.h"

namespace backreel::detail {

IndexArgument::IndexArgument(const Checks& check, std::string_view role, const Tensor& index,
                             Device data_device)
    : op_(check.op()), fault_slot_(runtime(data_device).fault_slot()) {
  if (!index.defined()) return;
  check.that(index.dtype() == i32 || index.dtype() == i64, role, " must be i32 or i64, but is ",
             about(index));
  check.that(index.device().is_cpu() || index.device() == data_device, role,
             " must be on the CPU or on the data's device (", data_device, "), but is ", about(index));
  as_given_ = dense(index);
  on_device_ = dense(as_given_, index.dtype(), data_device);
}

IndexView IndexArgument::view_of_indices(const Tensor& indices) {
  return {.data = data_or_null(indices), .is_64_bit = indices.defined() && indices.dtype() == i64};
}

}  // namespace backreel::detail

#pragma once

#include "core/tensor/checks.h"
#include "ops/common/index_view.h"

namespace backreel::detail {

// An op's i32 or i64 argument, made dense and brought to the data's device. It may be undefined.
//
// Values on the CPU are checked at the call, through `host_view`. Values on a GPU are checked by the kernel.
class IndexArgument {
 public:
  IndexArgument(const Checks& check, std::string_view role, const Tensor& index, Device data_device);

  IndexView view() const { return view_of_indices(on_device_); }
  bool is_on_host() const { return !as_given_.defined() || as_given_.device().is_cpu(); }
  IndexView host_view() const { return view_of_indices(as_given_); }

  // `pattern` is the error message, and must be a string literal.
  FaultSink sink(const char* pattern) const { return {.slot = fault_slot_, .op = op_, .pattern = pattern}; }

  // For indices in [0, limit). `pattern` takes the largest valid index, a position and its value.
  // `Indices` may wrap BoundedIndices, to let further values through.
  template <class Indices = BoundedIndices>
  Indices bounded(int64_t limit, const char* pattern) const {
    const auto reading = [&](IndexView values) {
      return Indices{BoundedIndices{.values = values, .limit = limit, .out_of_range = sink(pattern)}};
    };
    const int64_t count = as_given_.numel();
    Checks(op_).that(limit > 0 || count == 0, "there is nothing to index, but the indices are ",
                     about(as_given_));
    if (is_on_host()) {
      const Indices on_host = reading(host_view());
      for (int64_t i = 0; i < count; ++i) static_cast<void>(on_host[i]);
    }
    return reading(view());
  }

 private:
  static IndexView view_of_indices(const Tensor& indices);

  const char* op_;
  FaultSlot* fault_slot_;
  Tensor as_given_, on_device_;
};

}  // namespace backreel::detail

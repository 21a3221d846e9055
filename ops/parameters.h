#pragma once

#include <vector>

#include "apply.h"
#include "checks.h"
#include "copy.h"
#include "optimizer_kernel.h"
#include "tensor_impl.h"

namespace backreel::detail {

// Throws unless each is a leaf that appears once.
void check_parameters(const Checks& check, const Tensors& parameters);

// An optimizer's parameters, each with the state that it keeps for them.
class Parameters {
 public:
  struct Entry {
    Tensor value;
    Tensor master;     // For 16-bit values. It starts stale, so the first step fills it.
    Tensors averages;  // Widened, starting at zero.
    int64_t steps = 0;
  };

  // All state is allocated here, so that a step does not run out of memory half-way.
  Parameters(const Checks& check, Tensors values, size_t averages_each);

  void clear_grads();

  // Updates each parameter that has a gradient, by the rule that `rule_for(entry)` returns.
  void step(const auto& rule_for) {
    for (Entry& entry : entries_) {
      const Tensor grad = entry.value.grad();
      if (!grad.defined()) continue;
      ++entry.steps;
      const Tensor weights = dense(entry.value);
      const Update<decltype(rule_for(entry))> update{
          .dtype = weights.dtype(),
          .grad_dtype = grad.dtype(),
          .parameter = weights.raw_data(),
          .grad = grad.raw_data(),
          .master = static_cast<float*>(data_or_null(entry.master)),
          .rule = rule_for(entry)};
      for_each_index(weights.device(), weights.numel(), update);
      if (!entry.value.is_contiguous()) copy_into(entry.value, weights);
      mark_written(entry.value);
    }
  }

 private:
  std::vector<Entry> entries_;
};

}  // namespace backreel::detail

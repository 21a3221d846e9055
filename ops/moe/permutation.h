#pragma once

#include "ops/common/index_argument.h"
#include "ops/moe/routing_params.h"

// Sorts slots by expert, and moves tokens to their rows and back. Nothing here is recorded.
namespace backreel::detail {

struct SortedSlots {
  Tensor batch_sizes, row_of_slot;  // Both i64.
  Tensor sources;                   // The bytes of a RowSource for each row, if they were asked for.
};

struct SortOptions {
  bool last_group_takes_empty_slots = false;
  Tensor weights = {};  // Asks for the sources, of rows of `dtype`.
  DType dtype = bf16;
};

// The `experts` argument [tokens, choices], on the data's device. The caller has checked its rank.
class ExpertsArgument {
 public:
  ExpertsArgument(const Checks& check, const Tensor& experts, int64_t expert_count, Device device);

  const ExpertIds& ids() const { return ids_; }
  SortedSlots sort(const SortOptions& options) const;

 private:
  IndexArgument argument_;
  ExpertIds ids_;
  Shape shape_;
  Device device_;
};

// The weights must be dense. One of the two may be undefined.
Slots slots_of(const Tensor& row_of_slot, const Tensor& weights);

// Permute and unpermute are each other's gradient, so neither needs a scatter-add. Undefined means absent.
struct PermuteArguments {
  Tensor weights = {}, rows = {}, expert_outputs = {}, grad_weights = {};
};
void permute_tokens(const Tensor& row_of_slot, const Tensor& tokens, const PermuteArguments& args);
Tensor unpermute_tokens(const Tensor& row_of_slot, const Tensor& rows, const Tensor& weights,
                        const Tensor& addend);

}  // namespace backreel::detail

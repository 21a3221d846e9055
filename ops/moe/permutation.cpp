#include "ops/moe/permutation.h"

#include "core/runtime/backends.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/rows.h"

namespace backreel::detail {

ExpertsArgument::ExpertsArgument(const Checks& check, const Tensor& experts, int64_t expert_count,
                                 Device device)
    : argument_(check, "experts", experts, device),
      ids_(argument_.bounded<ExpertIds>(
          expert_count,
          "experts must be from 0 to {}, but the one at position {} is {} (-1 stands for none)")),
      shape_(experts.shape()),
      device_(device) {
  check.size({expert_count});
}

SortedSlots ExpertsArgument::sort(const SortOptions& options) const {
  const Tensor weights = dense(options.weights);
  SortedSlots sorted{.batch_sizes = allocate({ids_.ids.limit}, i64, device_),
                     .row_of_slot = allocate(shape_, i64, device_),
                     .sources = weights.defined() ? allocate(shape_, i64, device_) : Tensor{}};
  static_assert(sizeof(RowSource) == sizeof(int64_t));
  launch(device_, RoutingParams{.experts = ids_,
                                .count = sorted.row_of_slot.numel(),
                                .slots = slots_of(sorted.row_of_slot, weights),
                                .batch_sizes = sorted.batch_sizes.data<int64_t>(),
                                .last_group_takes_empty_slots = options.last_group_takes_empty_slots,
                                .sources = static_cast<RowSource*>(data_or_null(sorted.sources)),
                                .dtype = options.dtype});
  return sorted;
}

Slots slots_of(const Tensor& row_of_slot, const Tensor& weights) {
  const Tensor& either = row_of_slot.defined() ? row_of_slot : weights;
  return {static_cast<int64_t*>(data_or_null(row_of_slot)), either.size(1), data_or_null(weights),
          weights.defined() && weights.dtype() == f32};
}

void permute_tokens(const Tensor& row_of_slot, const Tensor& tokens, const PermuteArguments& args) {
  const Tensor source = aligned(tokens);
  const Tensor weights = dense(args.weights);
  const Tensor expert_outputs = aligned(args.expert_outputs);
  if (source.numel() == 0 && args.grad_weights.defined()) fill(args.grad_weights, 0);
  for_each_row(
      source.device(), row_of_slot.numel(), source.size(1),
      PermuteTokens{.dtype = source.dtype(),
                    .slots = slots_of(row_of_slot, weights),
                    .tokens = source.raw_data(),
                    .rows = data_or_null(args.rows),
                    .expert_outputs = data_or_null(expert_outputs),
                    .grad_weights = data_or_null(args.grad_weights),
                    .grad_weights_dtype = args.grad_weights.defined() ? args.grad_weights.dtype() : f32});
}

Tensor unpermute_tokens(const Tensor& row_of_slot, const Tensor& rows, const Tensor& weights,
                        const Tensor& addend) {
  const Tensor source = aligned(rows);
  const Tensor dense_weights = dense(weights);
  const Tensor dense_addend = aligned(addend);
  Tensor out = allocate_like(rows, {row_of_slot.size(0), rows.size(1)});
  if (out.numel() == 0) return out;
  launch(out.device(), UnpermuteTokensParams{.dtype = out.dtype(),
                                             .slots = slots_of(row_of_slot, dense_weights),
                                             .tokens = out.size(0),
                                             .width = out.size(1),
                                             .rows = source.raw_data(),
                                             .addend = data_or_null(dense_addend),
                                             .out = out.raw_data()});
  return out;
}

}  // namespace backreel::detail

#include <backreel/autograd.h>
#include <backreel/moe.h>
#include <backreel/passes.h>

#include "autograd/accumulated_grad.h"
#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "ops/common/kernel_override.h"
#include "ops/common/rows.h"
#include "ops/gemm/gemm.h"
#include "ops/moe/expert_rows.h"
#include "ops/moe/gemv_params.h"

// The layer is: sort the slots by expert; gather, multiply by gate_up and activate; multiply by down; sum
// each token's rows. docs/internals/moe-kernels.md has the design.
namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("moe");

enum Input : uint8_t { kX, kWeights, kGateUp, kDown, kResidual };
enum Saved : uint8_t { kPre = kDown + 1, kBatchSizes, kRowOfSlot, kSources };  // After the first four inputs.

// x's gradient comes before the matrices', so that its rows, the largest tensor here, are gone by then.
Tensors moe_backward(const BackwardContext& context, const HiddenLayer& hidden) {
  const Tensor& grad = context.grad();
  const bool needs_pre = context.needs(kX) || context.needs(kGateUp);
  if (!needs_pre && !context.needs(kWeights) && !context.needs(kDown)) return {{}, {}, {}, {}, grad};

  const Tensor dy = aligned(grad);
  const Tensor& weights = context.saved(kWeights);
  const MatrixOperand gate_up(context.saved(kGateUp));
  const MatrixOperand down(context.saved(kDown));
  const ExpertRows rows(
      hidden, {context.saved(kBatchSizes), context.saved(kRowOfSlot), context.saved(kSources)}, weights);
  const auto grad_dtype = [&](Input input) { return context.needs(input) ? context.grad_dtype(input) : f32; };
  const ExpertRows::HiddenGradients grads{
      .weighted = context.needs(kDown) ? rows.allocate_rows(hidden.hidden) : Tensor{},
      .of_weights =
          context.needs(kWeights) ? allocate(weights.shape(), grad_dtype(kWeights), dy.device()) : Tensor{},
      .of_pre = needs_pre ? reuse_saved_or_allocate(context, kPre) : Tensor{}};
  rows.activate_backward(dy, down, context.saved(kPre), grads);
  const Tensor dx = context.needs(kX)
                        ? rows.token_gradients(grads.of_pre, gate_up, take_accumulated_grad(context, kX))
                        : Tensor{};

  // Each comes in its matrix's own layout, so that the tensor behind a transposed view gets a dense gradient.
  const ExpertRows::Wgrad of_gate_up{context.needs(kGateUp) ? grads.of_pre : Tensor{},
                                     aligned(context.saved(kX)), gate_up.is_column_major(),
                                     grad_dtype(kGateUp)};
  const ExpertRows::Wgrad of_down{grads.weighted, dy, !down.is_column_major(), grad_dtype(kDown)};
  const auto wgrads = rows.wgrads({of_gate_up, of_down});
  const auto shaped_like = [](const MatrixOperand& matrices, const Tensor& wgrad) {
    return wgrad.defined() && matrices.is_column_major() ? transposed(wgrad) : wgrad;
  };
  return {dx, grads.of_weights, shaped_like(gate_up, wgrads[0]), shaped_like(down, wgrads[1]), grad};
}

ExpertFunction function_of(ExpertActivation activation) {
  switch (activation) {
    case ExpertActivation::swiglu: return ExpertFunction::silu;
    case ExpertActivation::geglu: return ExpertFunction::gelu;
    case ExpertActivation::squared_relu: return ExpertFunction::squared_relu;
  }
  check.fail("there is no activation number ", static_cast<int>(activation));
}

HiddenLayer check_arguments(const Tensor& x, const Tensor& experts, const Tensor& weights,
                            const Tensor& gate_up, const Tensor& down, const MoeOptions& options) {
  const ExpertFunction function = function_of(options.activation);
  const char* const gate_up_axes = is_gated(function) ? "[E, 2N, D]" : "[E, N, D]";
  check.floating("x", x);
  check.parameter("x", x, "weights", weights);
  check.alike("x", x, "gate_up", gate_up);
  check.alike("x", x, "down", down);
  check.rank("x", x, 2, "[T, D]");
  check.rank("experts", experts, 2, "[T, K]");
  check.rank("gate_up", gate_up, 3, gate_up_axes);
  check.rank("down", down, 3, "[E, D, N]");
  check.that(experts.size(0) == x.size(0), "experts must be [T, K] for x [T, D], but they are ",
             about(experts), " and ", about(x));
  check.that(weights.shape() == experts.shape(), "weights must be ", experts.shape(),
             " like the experts, but are ", about(weights));
  check.that(down.size(1) == x.size(1), "down must be [E, D, N] for x [T, D], but they are ", about(down),
             " and ", about(x), down.size(2) == x.size(1) ? "; down.transpose(1, 2) would fit" : "");
  check.that(down.size(0) > 0, "there must be an expert, but down is ", about(down));
  check.size({2, down.size(2)});

  const HiddenLayer hidden{x.dtype(), function, down.size(2)};
  const Shape expected{down.size(0), hidden.pre_width(), x.size(1)};
  check.that(gate_up.shape() == expected, "gate_up must be ", gate_up_axes, " for ",
             is_gated(function) ? "a gated activation" : "squared_relu", ", which is ", expected,
             " beside down ", about(down), ", but is ", about(gate_up));
  check.size({experts.numel(), std::max(x.size(1), hidden.pre_width())});
  if (const Tensor& residual = options.residual; residual.defined()) {
    check.alike("x", x, "the residual", residual);
    check.that(residual.shape() == x.shape(), "the residual must be ", x.shape(), " like x, but is ",
               about(residual));
  }
  return hidden;
}

// With no more slots than experts, reading a matrix for each slot costs little more than reading it once.
bool takes_gemvs(int64_t slots, const MatrixOperand& gate_up, const MatrixOperand& down) {
  const auto has_aligned_rows = [](const MatrixOperand& operand) {
    const Tensor& tensor = operand.tensor();
    return !operand.is_column_major() && tensor.numel() > 0 && tensor.size(2) <= 1 << 30 &&
           tensor.size(2) * element_size(tensor.dtype()) % kMatrixAlignment == 0 &&
           is_16_byte_aligned(operand.view(), tensor.dtype());
  };
  const bool is_allowed = may_take_tuned_kernel() && kernel_override.choice != KernelChoice::tuned;
  return is_allowed && down.tensor().device().is_cuda() && slots > 0 && slots <= down.tensor().size(0) &&
         has_aligned_rows(gate_up) && has_aligned_rows(down);
}

SortedSlots sorted_slots(const ExpertsArgument& chosen, const Tensor& weights, const MatrixOperand& gate_up,
                         const MatrixOperand& down) {
  const bool fuses = ExpertRows::can_fuse(weights.numel(), gate_up, down);
  return chosen.sort({.weights = fuses ? weights : Tensor{}, .dtype = down.tensor().dtype()});
}

struct Forward {
  Tensor y;
  Tensor pre;  // This and the sorted slots are for backward.
  SortedSlots sorted;
};

Forward forward(const HiddenLayer& hidden, const Tensor& x, const Tensor& experts, const Tensor& weights,
                const MatrixOperand& gate_up, const MatrixOperand& down, const Tensor& residual, bool keeps) {
  const ExpertsArgument chosen(check, experts, down.tensor().size(0), x.device());
  const int64_t slots = experts.numel();
  const bool by_gemvs = takes_gemvs(slots, gate_up, down);
  Forward out;
  if (keeps || !by_gemvs) out.sorted = sorted_slots(chosen, weights, gate_up, down);
  if (!by_gemvs) {
    const ExpertRows rows(hidden, out.sorted, weights);
    ExpertRows::Activated activated = rows.activate(x, gate_up, keeps);
    return {rows.output(std::move(activated.activation), down, residual), activated.pre, out.sorted};
  }

  out.y = allocate_like(x, x.shape());
  if (keeps) out.pre = allocate({slots, hidden.pre_width()}, x.dtype(), x.device());
  const Tensor dense_residual = dense(residual);
  touches_only(gate_up.tensor(), slots * hidden.pre_width() * x.size(1));
  touches_only(down.tensor(), slots * hidden.hidden * x.size(1));
  launch_on_gpu(x.device(), ExpertGemvsParams{.layer = hidden,
                                              .experts = chosen.ids(),
                                              .slots = slots_of(out.sorted.row_of_slot, weights),
                                              .tokens = x.size(0),
                                              .width = x.size(1),
                                              .x = x.raw_data(),
                                              .gate_up = gate_up.view(),
                                              .down = down.view(),
                                              .residual = data_or_null(dense_residual),
                                              .pre = data_or_null(out.pre),
                                              .out = out.y.raw_data()});
  return out;
}

}  // namespace

Tensor moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const MoeOptions& options) {
  const Span span(check.op());
  const HiddenLayer hidden = check_arguments(x, experts, weights, gate_up, down, options);
  notify_scalars(options.activation);
  const bool keeps = is_tracked(x) || is_tracked(weights) || is_tracked(gate_up) || is_tracked(down);
  const auto [y, pre, sorted] = forward(hidden, aligned(x), experts, dense(weights), MatrixOperand(gate_up),
                                        MatrixOperand(down), options.residual, keeps);
  const Tensors saved =
      keeps ? Tensors{keep_for(gate_up, x), weights,       gate_up, down, pre, sorted.batch_sizes,
                      sorted.row_of_slot,   sorted.sources}
            : Tensors{};
  const auto backward = [hidden](const BackwardContext& context) { return moe_backward(context, hidden); };
  return record(check.op(), {.inputs = {x, weights, gate_up, down, options.residual},
                             .outputs = {y},
                             .saved = saved,
                             .backward = backward})[0];
}

Tensors passes::moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
                    const Tensor& down, const MoeOptions& options, bool keeps) {
  const Span span(check.op());
  const HiddenLayer hidden = check_arguments(x, experts, weights, gate_up, down, options);
  const Forward out = forward(hidden, aligned(x), experts, dense(weights), MatrixOperand(gate_up),
                              MatrixOperand(down), options.residual, keeps);
  if (keeps && out.pre.numel() > 0) {
    const ZeroEmptySlots zero{{out.sorted.row_of_slot.data<int64_t>()},
                              static_cast<uint16_t*>(out.pre.raw_data()),
                              static_cast<int64_t>(byte_count(out.pre)) / 2 / experts.numel()};
    launch(x.device(), zero.over(experts.numel()));
  }
  return {out.y, out.pre};
}

// It sorts the slots again, since what the sort gives depends on alignment, which a framework's compiler
// cannot foresee.
Tensors passes::moe_backward(const Tensor& dy, const Tensor& pre, const Tensor& x, const Tensor& experts,
                             const Tensor& weights, const Tensor& gate_up, const Tensor& down,
                             const MoeOptions& options, const Needs& needs) {
  const HiddenLayer hidden = check_arguments(x, experts, weights, gate_up, down, options);
  check.like("dy", dy, x.shape(), x.dtype(), x.device());
  check.like("pre", pre, {experts.numel(), hidden.pre_width()}, x.dtype(), x.device());
  check.that(needs.size() == kResidual, "needs must have 4 entries, but has ", needs.size());
  const MatrixOperand first(gate_up);
  const MatrixOperand second(down);
  const SortedSlots sorted = sorted_slots({check, experts, down.size(0), x.device()}, weights, first, second);
  const Recording call{
      .inputs = {x, weights, gate_up, down, {}},
      .outputs = {},
      .saved = {x, weights, first.tensor(), second.tensor(), aligned(pre), sorted.batch_sizes,
                sorted.row_of_slot, sorted.sources},
      .backward = [&](const BackwardContext& context) { return backreel::moe_backward(context, hidden); }};
  Tensors grads =
      apply_rule(check, call, {dy}, {needs[kX], needs[kWeights], needs[kGateUp], needs[kDown], false});
  grads.pop_back();
  return grads;
}

}  // namespace backreel

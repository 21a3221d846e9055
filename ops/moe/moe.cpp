#include <backreel/autograd.h>
#include <backreel/moe.h>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "ops/common/rows.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/grouped_gemms.h"
#include "ops/moe/fused_params.h"
#include "ops/moe/permutation.h"

// The layer is: sort the slots by expert; gather, multiply by gate_up and activate; multiply by down; sum
// each token's rows. The second step and its gradients are fused where the GEMM kernel can gather, and
// composed of separate passes elsewhere. docs/internals/hopper-moe.md has the design.
namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("moe");

enum Input : uint8_t { kX, kWeights, kGateUp, kDown, kResidual };
enum Saved : uint8_t { kPre = kDown + 1, kBatchSizes, kRowOfSlot, kSources };  // After the first four inputs.

// What forward and backward share.
class Layer {
 public:
  Layer(const HiddenLayer& hidden, const SortedSlots& sorted, const Tensor& weights)
      : hidden_(hidden),
        sorted_(sorted),
        weights_(dense(weights)),
        gemms_({.sizes = {sorted.batch_sizes.raw_data(), true},
                .count = sorted.batch_sizes.numel(),
                .rows = rows(),
                .may_leave_rows = true},
               std::min(sorted.batch_sizes.numel(), rows()), false) {}

  struct Activated {
    Tensor pre, activation;
  };

  Activated activate(const Tensor& x, const MatrixOperand& gate_up, bool keeps_pre) const {
    Activated out;
    if (!is_fused()) {
      out.pre = gemms_.m_grouped(permuted(x), gate_up.tensor(), true).run(device());
    } else if (keeps_pre) {
      out.pre = allocate_rows(hidden_.pre_width());
    }
    out.activation = allocate_rows(hidden_.hidden);
    const ActivateParams params{hidden_, slots(), rows(), data_or_null(out.pre), out.activation.raw_data()};
    if (is_fused()) {
      touches_only(gate_up.tensor(), rows() * hidden_.pre_width() * x.size(1));
      launch_on_gpu(device(),
                    FusedActivateParams{gemms_.groups(), gathered(x), gate_up.transposed_view(), params});
    } else {
      launch(device(), params);
    }
    return out;
  }

  // Multiplies each row by its expert's matrix, and sums each token's products.
  Tensor combine(Tensor rows, const Tensor& matrices, bool is_forward, const Tensor& addend) const {
    const Tensor products = gemms_.m_grouped(std::exchange(rows, {}), matrices, is_forward).run(device());
    return unpermute_tokens(sorted_.row_of_slot, products, is_forward ? weights_ : Tensor{}, addend);
  }

  // The outputs of ActivateBackwardParams. Undefined ones are not wanted.
  struct HiddenGradients {
    Tensor of_pre, weighted, of_weights;
  };

  void activate_backward(const Tensor& dy, const MatrixOperand& down, const Tensor& pre,
                         const HiddenGradients& out) const {
    ActivateBackwardParams params{
        .layer = hidden_,
        .slots = slots(),
        .count = rows(),
        .pre = pre.raw_data(),
        .products = nullptr,
        .grad_pre = data_or_null(out.of_pre),
        .weighted = data_or_null(out.weighted),
        .grad_weights = data_or_null(out.of_weights),
        .grad_weights_dtype = out.of_weights.defined() ? out.of_weights.dtype() : f32};
    if (is_fused()) {
      return launch_on_gpu(device(),
                           FusedActivateBackwardParams{gemms_.groups(), gathered(dy), down.view(), params});
    }
    const Tensor products = gemms_.m_grouped(permuted(dy), down.tensor(), false).run(device());
    params.products = products.raw_data();
    launch(device(), params);
  }

  // For each expert, the transpose of its rows of `hidden` times its tokens, or the transpose of that.
  struct Wgrad {
    Tensor hidden, tokens;  // `hidden` is undefined if the gradient is not wanted.
    bool is_transposed;
    DType dtype;
  };

  Tensors wgrads(const std::array<Wgrad, 2>& wanted) const {
    Tensors out(wanted.size());
    FusedWgradsParams fused{.dtype = hidden_.dtype, .groups = gemms_.groups(), .wgrads = {}};
    for (size_t i = 0; i < wanted.size(); ++i) {
      const auto& [hidden, tokens, is_transposed, dtype] = wanted[i];
      if (!hidden.defined()) continue;
      const Tensor rows = is_fused() ? tokens : permuted(tokens);
      PreparedGemm gemm =
          gemms_.k_grouped(is_transposed ? rows : hidden, is_transposed ? hidden : rows, dtype);
      out[i] = is_fused() ? gemm.allocate_out(device()) : gemm.run(device());
      fused.wgrads[i] = {hidden.raw_data(), hidden.size(1), gathered(tokens),
                         out[i].raw_data(), is_transposed,  dtype};
    }
    if (is_fused() && (out[0].defined() || out[1].defined())) launch_on_gpu(device(), fused);
    return out;
  }

  Tensor allocate_rows(int64_t width) const { return allocate({rows(), width}, hidden_.dtype, device()); }

 private:
  bool is_fused() const { return sorted_.sources.defined(); }
  int64_t rows() const { return sorted_.row_of_slot.numel(); }
  Device device() const { return sorted_.row_of_slot.device(); }
  Slots slots() const { return slots_of(sorted_.row_of_slot, weights_); }

  GatheredRows gathered(const Tensor& tokens) const {
    return {tokens.raw_data(), tokens.size(1), static_cast<const RowSource*>(data_or_null(sorted_.sources))};
  }

  Tensor permuted(const Tensor& tokens) const {
    const Tensor rows = allocate_rows(tokens.size(1));
    permute_tokens(sorted_.row_of_slot, tokens, {.rows = rows});
    return rows;
  }

  HiddenLayer hidden_;
  SortedSlots sorted_;
  Tensor weights_;
  GroupedGemms gemms_;
};

// x's gradient comes before the matrices', so that its rows, the largest tensor here, are gone by then.
Tensors moe_backward(const BackwardContext& context, const HiddenLayer& hidden) {
  const Tensor& grad = context.grad();
  const bool needs_pre = context.needs(kX) || context.needs(kGateUp);
  if (!needs_pre && !context.needs(kWeights) && !context.needs(kDown)) return {{}, {}, {}, {}, grad};

  const Tensor dy = aligned(grad);
  const Tensor& weights = context.saved(kWeights);
  const MatrixOperand gate_up(context.saved(kGateUp));
  const MatrixOperand down(context.saved(kDown));
  const Layer layer(hidden, {context.saved(kBatchSizes), context.saved(kRowOfSlot), context.saved(kSources)},
                    weights);
  const auto grad_dtype = [&](Input input) { return context.needs(input) ? context.grad_dtype(input) : f32; };
  const Layer::HiddenGradients grads{
      .of_pre = needs_pre ? reuse_saved_or_allocate(context, kPre) : Tensor{},
      .weighted = context.needs(kDown) ? layer.allocate_rows(hidden.hidden) : Tensor{},
      .of_weights =
          context.needs(kWeights) ? allocate(weights.shape(), grad_dtype(kWeights), dy.device()) : Tensor{}};
  layer.activate_backward(dy, down, context.saved(kPre), grads);
  const Tensor dx = context.needs(kX) ? layer.combine(grads.of_pre, gate_up.tensor(), false,
                                                      take_accumulated_grad(context, kX))
                                      : Tensor{};

  // Each comes in its matrix's own layout, so that the tensor behind a transposed view gets a dense gradient.
  const Tensors wgrads =
      layer.wgrads({{{context.needs(kGateUp) ? grads.of_pre : Tensor{}, aligned(context.saved(kX)),
                      gate_up.is_column_major(), grad_dtype(kGateUp)},
                     {grads.weighted, dy, !down.is_column_major(), grad_dtype(kDown)}}});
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

// Whether a kernel that can gather takes the layer's GEMMs. These two have the sizes and strides of them all.
bool can_fuse(const Tensor& x, int64_t rows, const MatrixOperand& gate_up, const MatrixOperand& down) {
  const auto can_gather = [&](const MatrixOperand& matrices) {
    const Shape& shape = matrices.tensor().shape();
    const GmmParams gemm{.grouping = Grouping::m,
                         .dtype = x.dtype(),
                         .out_dtype = x.dtype(),
                         .allow_tf32 = false,
                         .groups = {.sizes = {}, .count = shape[0], .rows = rows},
                         .a = {nullptr, 0, shape[1], false},
                         .b = matrices.view(),
                         .out = nullptr,
                         .m = 0,
                         .n = shape[2],
                         .k = shape[1]};
    // The wgrads' rows and the epilogues' vectors are counted in 32 bits.
    return shape[0] * std::max(shape[1], shape[2]) <= 1 << 30 &&
           rows * gate_up.tensor().size(1) < int64_t{1} << 35 &&
           visit_backend(x.device(), [&](auto backend) { return gemm.traits(backend).can_gather; });
  };
  return can_gather(gate_up) && can_gather(down);
}

}  // namespace

Tensor moe(const Tensor& x, const Tensor& experts, const Tensor& weights, const Tensor& gate_up,
           const Tensor& down, const MoeOptions& options) {
  const Span span(check.op());
  const HiddenLayer hidden = check_arguments(x, experts, weights, gate_up, down, options);
  notify_scalars(options.activation);
  const MatrixOperand first(gate_up);
  const MatrixOperand second(down);
  const bool fuses = can_fuse(x, experts.numel(), first, second);
  const SortedSlots sorted = sort_slots(check, experts, down.size(0), x.device(),
                                        {.weights = fuses ? weights : Tensor{}, .dtype = x.dtype()});

  const Layer layer(hidden, sorted, weights);
  const bool keeps = is_tracked(x) || is_tracked(weights) || is_tracked(gate_up) || is_tracked(down);
  auto [pre, activation] = layer.activate(aligned(x), first, keeps);
  if (!keeps) pre = {};
  const Tensor y = layer.combine(std::move(activation), second.tensor(), true, options.residual);
  return record(check.op(), {.inputs = {x, weights, gate_up, down, options.residual},
                             .outputs = {y},
                             .saved = keeps ? Tensors{keep_for(gate_up, x), weights, gate_up, down, pre,
                                                      sorted.batch_sizes, sorted.row_of_slot, sorted.sources}
                                            : Tensors{},
                             .backward = [hidden](const BackwardContext& context) {
                               return moe_backward(context, hidden);
                             }})[0];
}

}  // namespace backreel

#include "ops/moe/expert_rows.h"

#include <algorithm>
#include <utility>

namespace backreel::detail {

ExpertRows::ExpertRows(const HiddenLayer& hidden, const SortedSlots& sorted, const Tensor& weights)
    : hidden_(hidden),
      sorted_(sorted),
      weights_(dense(weights)),
      gemms_({.sizes = {sorted.batch_sizes.raw_data(), true},
              .count = sorted.batch_sizes.numel(),
              .rows = rows(),
              .may_leave_rows = true},
             std::min(sorted.batch_sizes.numel(), rows()), false) {}

// The two GEMMs that are asked about have the sizes and strides of all six.
bool ExpertRows::can_fuse(int64_t rows, const MatrixOperand& gate_up, const MatrixOperand& down) {
  const auto can_gather = [rows](const MatrixOperand& matrices) {
    const Tensor& tensor = matrices.tensor();
    const GmmParams gemm{.grouping = Grouping::m,
                         .dtype = tensor.dtype(),
                         .out_dtype = tensor.dtype(),
                         .allow_tf32 = false,
                         .groups = {.sizes = {}, .count = tensor.size(0), .rows = rows},
                         .a = {nullptr, 0, tensor.size(1), false},
                         .b = matrices.view(),
                         .out = nullptr,
                         .m = 0,
                         .n = tensor.size(2),
                         .k = tensor.size(1)};
    return visit_backend(tensor.device(), [&](auto backend) { return gemm.traits(backend).can_gather; });
  };
  // The wgrads' rows and the epilogues' vectors are counted in 32 bits.
  const Shape& shape = gate_up.tensor().shape();
  return can_gather(gate_up) && can_gather(down) && shape[0] * std::max(shape[1], shape[2]) <= 1 << 30 &&
         rows * shape[1] < int64_t{1} << 35;
}

ExpertRows::Activated ExpertRows::activate(const Tensor& x, const MatrixOperand& gate_up,
                                           bool keeps_pre) const {
  Tensor pre;
  if (!is_fused()) {
    pre = gemms_.m_grouped(permuted(x), gate_up.tensor(), true).run(device());
  } else if (keeps_pre) {
    pre = allocate_rows(hidden_.pre_width());
  }
  const Tensor activation = allocate_rows(hidden_.hidden);
  const ActivateParams params{hidden_, slots(), rows(), data_or_null(pre), activation.raw_data()};
  if (is_fused()) {
    touches_only(gate_up.tensor(), rows() * hidden_.pre_width() * x.size(1));
    launch_on_gpu(device(),
                  FusedActivateParams{gemms_.groups(), gathered(x), gate_up.transposed_view(), params});
  } else {
    launch(device(), params);
  }
  return {keeps_pre ? pre : Tensor{}, activation};
}

void ExpertRows::activate_backward(const Tensor& dy, const MatrixOperand& down, const Tensor& pre,
                                   const HiddenGradients& out) const {
  const Tensor products =
      is_fused() ? Tensor{} : gemms_.m_grouped(permuted(dy), down.tensor(), false).run(device());
  const ActivateBackwardParams params{
      .layer = hidden_,
      .slots = slots(),
      .count = rows(),
      .pre = pre.raw_data(),
      .products = data_or_null(products),
      .grad_pre = data_or_null(out.of_pre),
      .weighted = data_or_null(out.weighted),
      .grad_weights = data_or_null(out.of_weights),
      .grad_weights_dtype = out.of_weights.defined() ? out.of_weights.dtype() : f32};
  if (!is_fused()) return launch(device(), params);
  touches_only(down.tensor(), rows() * hidden_.hidden * dy.size(1));
  launch_on_gpu(device(), FusedActivateBackwardParams{gemms_.groups(), gathered(dy), down.view(), params});
}

Tensor ExpertRows::output(Tensor activation, const MatrixOperand& down, const Tensor& residual) const {
  const Tensor outputs = gemms_.m_grouped(activation, down.tensor(), true).run(device());
  activation = {};
  return unpermute_tokens(sorted_.row_of_slot, outputs, weights_, residual);
}

Tensor ExpertRows::token_gradients(const Tensor& grad_pre, const MatrixOperand& gate_up,
                                   const Tensor& addend) const {
  const Tensor by_row = gemms_.m_grouped(grad_pre, gate_up.tensor(), false).run(device());
  return unpermute_tokens(sorted_.row_of_slot, by_row, {}, addend);
}

std::array<Tensor, 2> ExpertRows::wgrads(const std::array<Wgrad, 2>& wanted) const {
  std::array<Tensor, 2> out;
  FusedWgradsParams fused{.dtype = hidden_.dtype, .groups = gemms_.groups(), .wgrads = {}};
  for (size_t i = 0; i < wanted.size(); ++i) {
    const auto& [hidden, tokens, is_transposed, dtype] = wanted[i];
    if (!hidden.defined()) continue;
    const Tensor rows = is_fused() ? tokens : permuted(tokens);
    PreparedGemm gemm = gemms_.k_grouped(is_transposed ? rows : hidden, is_transposed ? hidden : rows, dtype);
    out[i] = is_fused() ? gemm.allocate_out(device()) : gemm.run(device());
    fused.wgrads[i] = {.hidden = hidden.raw_data(),
                       .features = hidden.size(1),
                       .gathered = gathered(tokens),
                       .out = out[i].raw_data(),
                       .out_is_transposed = is_transposed,
                       .out_dtype = dtype};
  }
  if (is_fused() && fused.either().features > 0) launch_on_gpu(device(), fused);
  return out;
}

GatheredRows ExpertRows::gathered(const Tensor& tokens) const {
  return {tokens.raw_data(), tokens.size(1), static_cast<const RowSource*>(data_or_null(sorted_.sources))};
}

Tensor ExpertRows::permuted(const Tensor& tokens) const {
  Tensor rows = allocate_rows(tokens.size(1));
  permute_tokens(sorted_.row_of_slot, tokens, {.rows = rows});
  return rows;
}

}  // namespace backreel::detail

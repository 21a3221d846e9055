#pragma once

#include <array>

#include "ops/gemm/grouped_gemms.h"
#include "ops/moe/fused_params.h"
#include "ops/moe/permutation.h"

namespace backreel::detail {

// The steps of moe that work on one row for each slot, in the experts' order. They are fused where the sort
// has given the rows' sources, and composed of a gather, a GEMM and a pass of their own elsewhere. Tokens are
// dense and aligned. Nothing here is recorded.
class ExpertRows {
 public:
  ExpertRows(const HiddenLayer& hidden, const SortedSlots& sorted, const Tensor& weights);

  // Whether a kernel that can gather takes the layer's GEMMs.
  static bool can_fuse(int64_t rows, const MatrixOperand& gate_up, const MatrixOperand& down);

  Tensor allocate_rows(int64_t width) const { return allocate({rows(), width}, hidden_.dtype, device()); }

  struct Activated {
    Tensor pre;  // Only if it is kept.
    Tensor activation;
  };
  Activated activate(const Tensor& x, const MatrixOperand& gate_up, bool keeps_pre) const;

  // The outputs of ActivateBackwardParams. Undefined ones are not wanted.
  struct HiddenGradients {
    Tensor weighted, of_weights, of_pre;
  };
  void activate_backward(const Tensor& dy, const MatrixOperand& down, const Tensor& pre,
                         const HiddenGradients& out) const;

  // These multiply each row by its expert's matrix, and sum each token's products and its addend.
  Tensor output(Tensor activation, const MatrixOperand& down, const Tensor& residual) const;
  Tensor token_gradients(const Tensor& grad_pre, const MatrixOperand& gate_up, const Tensor& addend) const;

  // For each expert, the transpose of its rows of `hidden` times its tokens, or the transpose of that.
  struct Wgrad {
    Tensor hidden, tokens;  // `hidden` is undefined if the gradient is not wanted.
    bool is_transposed;
    DType dtype;
  };
  std::array<Tensor, 2> wgrads(const std::array<Wgrad, 2>& wanted) const;

 private:
  bool is_fused() const { return sorted_.sources.defined(); }
  int64_t rows() const { return sorted_.row_of_slot.numel(); }
  Device device() const { return sorted_.row_of_slot.device(); }
  Slots slots() const { return slots_of(sorted_.row_of_slot, weights_); }
  GatheredRows gathered(const Tensor& tokens) const;
  Tensor permuted(const Tensor& tokens) const;

  HiddenLayer hidden_;
  SortedSlots sorted_;
  Tensor weights_;
  GroupedGemms gemms_;
};

}  // namespace backreel::detail

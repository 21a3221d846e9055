#include <backreel/autograd.h>
#include <backreel/rwkv_block.h>

#include <algorithm>
#include <array>
#include <span>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "ops/common/rows.h"
#include "ops/rwkv/block_params.h"

namespace backreel {
namespace {

using namespace detail;

// An op's inputs are its data and then its weights, and it saves them all.
struct Signature {
  Checks check;
  std::span<const char* const> roles;
  size_t first_weight;
};

constexpr std::array kInputsRoles{"w", "k", "v", "rate", "v_first", "v_share", "k_k", "k_a"};
constexpr std::array kOutputRoles{"y", "r", "k", "v", "gate", "gain", "bias", "r_k"};
constexpr Signature kInputs{Checks("rwkv7_inputs"), kInputsRoles, 6};
constexpr Signature kOutput{Checks("rwkv7_output"), kOutputRoles, 5};
constexpr size_t kV = 2, kVFirst = 4;  // Among kInputsRoles.

// Only the first `data_count` of the data are given.
void check_arguments(const Signature& signature, const Tensors& in, size_t data_count) {
  const auto& [check, roles, first_weight] = signature;
  check.floating(roles[0], in[0]);
  check.rank(roles[0], in[0], 4, "[B, T, H, K]");
  for (size_t i = 1; i < data_count; ++i) {
    check.alike(roles[0], in[0], roles[i], in[i]);
    check.that(in[i].shape() == in[0].shape(), roles[0], " and ", roles[i],
               " must both be [B, T, H, K], but they are ", about(in[0]), " and ", about(in[i]));
  }
  for (size_t i = first_weight; i < in.size(); ++i) {
    check.parameter(roles[0], in[0], roles[i], in[i]);
    check.that(in[i].shape() == Shape{in[0].size(2), in[0].size(3)}, roles[i], " must be [H, K] for ",
               roles[0], " ", about(in[0]), ", but is ", about(in[i]));
  }
}

// The inputs as the kernels take them: aligned, and with one dtype for all the weights.
class Operands {
 public:
  Operands(const Signature& signature, Tensors inputs)
      : in_(std::move(inputs)), first_weight_(signature.first_weight) {
    const std::span weights = std::span(in_).subspan(first_weight_);
    if (std::ranges::any_of(weights, [](const Tensor& weight) { return weight.dtype() == f32; })) {
      for (Tensor& weight : weights) weight = dense(weight, f32);
    }
    for (Tensor& input : in_) input = aligned(input);
  }

  static Operands saved_in(const Signature& signature, const BackwardContext& context) {
    Tensors saved;
    for (size_t i = 0; i < signature.roles.size(); ++i) saved.push_back(context.saved(i));
    return {signature, std::move(saved)};
  }

  const Tensors& tensors() const { return in_; }
  const Tensor& like() const { return in_[0]; }
  HeadRows rows() const { return {like().dtype(), in_.back().dtype(), like().size(2)}; }

  Tensor incoming(const Tensor& grad) const {
    return grad.defined() ? aligned(grad) : filled(like().shape(), like().dtype(), like().device(), 0);
  }

  // Runs the functor that `make` gives for the data's gradients and the column sums. Returns those needed.
  template <class Make>
  Tensors gradients(const BackwardContext& context, const Make& make) const {
    Tensors grads(in_.size());
    for (size_t i = 0; i < first_weight_; ++i) {
      if (in_[i].defined()) grads[i] = allocate_like(like(), like().shape());
    }
    using Functor = decltype(make(grads, ColumnSums{}));
    const Tensor sums = allocate({like().size(2), Functor::kSumSets, like().size(3)},
                                 wide_dtype(like().dtype()), like().device());
    if (like().numel() == 0) fill(sums, 0);
    for_each_row(like(), make(grads, column_sums_in(sums)));
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!context.needs(i)) {
        grads[i] = {};
      } else if (i >= first_weight_) {
        grads[i] = copy_of(sums.select(1, static_cast<int64_t>(i - first_weight_)), context.grad_dtype(i),
                           sums.device());
      }
    }
    return grads;
  }

 private:
  Tensors in_;
  size_t first_weight_;
};

ProjectionPointers projection_pointers(const Tensors& x) {
  return {x[0].raw_data(), x[1].raw_data(),    data_or_null(x[2]),
          x[3].raw_data(), data_or_null(x[4]), data_or_null(x[5])};
}

// The record's outputs are w, k, a and b, and then v unless this is the first layer.
InputPointers input_pointers(const Tensors& x) {
  return {x[0].raw_data(), x[1].raw_data(), x.size() > 4 ? x[4].raw_data() : nullptr, x[2].raw_data(),
          x[3].raw_data()};
}
size_t output_count(const Tensors& inputs) { return inputs[kVFirst].defined() ? 5 : 4; }

BlockInputsOperands inputs_operands(const Operands& operands) {
  const Tensors& in = operands.tensors();
  return {operands.rows(), projection_pointers(in), in[6].raw_data(), in[7].raw_data()};
}

Tensors inputs_backward(const BackwardContext& context) {
  const Operands operands = Operands::saved_in(kInputs, context);
  Tensors incoming(output_count(operands.tensors()));
  for (size_t i = 0; i < incoming.size(); ++i) incoming[i] = operands.incoming(context.grad(i));
  return operands.gradients(context, [&](const Tensors& grads, ColumnSums sums) {
    return BlockInputsGradient{inputs_operands(operands), input_pointers(incoming),
                               projection_pointers(grads), sums};
  });
}

OutputPointers output_pointers(const Tensors& x) {
  return {x[0].raw_data(), x[1].raw_data(), x[2].raw_data(), x[3].raw_data(), x[4].raw_data()};
}

BlockOutputOperands output_operands(const Operands& operands, double eps) {
  const Tensors& in = operands.tensors();
  return {operands.rows(), output_pointers(in), in[5].raw_data(), in[6].raw_data(), in[7].raw_data(), eps};
}

}  // namespace

Rwkv7Inputs rwkv7_inputs(const Rwkv7Projections& x, const Tensor& k_k, const Tensor& k_a) {
  const Checks& check = kInputs.check;
  const Span span(check.op());
  const bool is_first_layer = !x.v_first.defined();
  check.that(is_first_layer != x.v_share.defined(), "v_first and v_share go together, but only ",
             is_first_layer ? "v_share" : "v_first", " is given");
  Tensors inputs{x.w, x.k, x.v, x.rate, x.v_first, x.v_share, k_k, k_a};
  check_arguments(kInputs, inputs, is_first_layer ? kVFirst : kInputs.first_weight);
  if (is_first_layer) inputs[kV] = {};

  const Operands operands(kInputs, inputs);
  Tensors out(output_count(inputs));
  for (Tensor& output : out) output = allocate_like(x.k, x.k.shape());
  for_each_row(x.k, BlockInputs{inputs_operands(operands), input_pointers(out)});
  out = record(check.op(), {.inputs = inputs, .outputs = out, .saved = inputs, .backward = inputs_backward});
  return {.w = out[0], .k = out[1], .v = is_first_layer ? x.v : out[4], .a = out[2], .b = out[3]};
}

Tensor rwkv7_output(const Tensor& y, const Tensor& r, const Tensor& k, const Tensor& v, const Tensor& gate,
                    const Rwkv7OutputWeights& weights, double eps) {
  const Checks& check = kOutput.check;
  const Span span(check.op());
  const Tensors inputs{y, r, k, v, gate, weights.gain, weights.bias, weights.r_k};
  check_arguments(kOutput, inputs, kOutput.first_weight);
  check.that(eps >= 0, "eps must be 0 or more, but is ", eps);
  notify_scalars(eps);

  const Operands operands(kOutput, inputs);
  const Tensor out = allocate_like(y, y.shape());
  for_each_row(y, BlockOutput{output_operands(operands, eps), out.raw_data()});

  const auto backward = [eps](const BackwardContext& context) {
    const Operands saved = Operands::saved_in(kOutput, context);
    const Tensor d_out = aligned(context.grad());
    return saved.gradients(context, [&](const Tensors& grads, ColumnSums sums) {
      return BlockOutputGradient{output_operands(saved, eps), d_out.raw_data(), output_pointers(grads), sums};
    });
  };
  return record(check.op(), {.inputs = inputs, .outputs = {out}, .saved = inputs, .backward = backward})[0];
}

}  // namespace backreel

#include "autograd/check/gradcheck_runner.h"

#include <backreel/random.h>

#include <algorithm>

#include "autograd/grad_mode.h"
#include "autograd/tape.h"
#include "core/runtime/capture.h"

namespace backreel::detail {
namespace {

// Magnitudes from 0.5 to 1.5 with either sign, so that no output's gradient goes unexamined.
Tensor random_weights_like(const Tensor& output) {
  constexpr uint64_t kSeed = 0x6772616463686b;
  manual_seed(kSeed);
  std::vector<float> weights = rand(output.shape()).to_vector<float>();
  for (float& weight : weights) weight = weight < 0.5F ? -0.5F - (2 * weight) : (2 * weight) - 0.5F;
  return tensor(weights, output.shape(), {.dtype = output.dtype(), .device = output.device()});
}

// A new leaf over the same elements, so that the caller's gradient is left alone.
Tensor alias_leaf(const Tensor& input) {
  Tensor leaf = input.detach();
  leaf.set_requires_grad();
  if (input.requires_grad()) leaf.set_grad_dtype(grad_dtype_at(TensorImpl::of(input).source));
  return leaf;
}

// The gradients that one backward gives these leaves. Every leaf, closed-over ones too, keeps what it had.
Tensors gradients_of(const Tensor& output, const Tensor& grad_output, const Tensors& leaves) {
  std::vector<std::pair<Leaf*, LeafGradient>> earlier;
  if (output.requires_grad()) {
    for (const auto& record : reachable_from(TensorImpl::of(output).source.record)) {
      if (!record->leaf) continue;
      const std::scoped_lock lock(record->leaf->mutex);
      earlier.emplace_back(record->leaf.get(), record->leaf->grad);
    }
    output.backward(grad_output, {.retain_tape = true});
  }
  Tensors grads;
  for (const Tensor& leaf : leaves) grads.push_back(leaf.grad().defined() ? leaf.grad() : zeros_like(leaf));
  for (const auto& [leaf, grad] : earlier) {
    const std::scoped_lock lock(leaf->mutex);
    leaf->grad = grad;
  }
  return grads;
}

}  // namespace

GradcheckRunner::GradcheckRunner(const Checks& check, const Function& function, const Tensors& inputs)
    : check_(check), function_(function) {
  check.that(function != nullptr, "the function is empty");
  refuse_waiting_in_capture(check.op());
  const bool any_marked = std::ranges::any_of(inputs, &Tensor::requires_grad);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_float = inputs[i].defined() && is_arithmetic_float(inputs[i].dtype());
    if (is_float && (inputs[i].requires_grad() || !any_marked)) checked_.push_back(i);
  }
}

Tensor GradcheckRunner::forward(const Tensors& inputs) const {
  set_generator_state(callers_state_);
  Tensor output = function_(inputs);
  check_.defined("the function's result", output);
  return output;
}

GradcheckRunner::Outcome GradcheckRunner::forward_and_backward(Tensors inputs,
                                                               const Tensor& grad_output) const {
  const auto recording = enable_grad();
  Tensors leaves;
  for (const size_t i : checked_) inputs[i] = leaves.emplace_back(alias_leaf(inputs[i]));
  const Tensor output = forward(inputs);
  Outcome outcome{.output = output.detach(), .grad_output = {}, .grads = {}};
  if (!is_floating_point(output.dtype())) return outcome;

  outcome.grad_output = grad_output.defined() ? grad_output.to(output.device()).to(output.dtype())
                                              : random_weights_like(output);
  outcome.grads = gradients_of(output, outcome.grad_output, leaves);
  return outcome;
}

void GradcheckRunner::fail_with_converted_inputs(std::string_view conversion, const Error& error) const {
  check_.fail("the function failed with its inputs ", conversion,
              " (it must take those, and get every tensor that it uses as an input): ", error.what());
}

}  // namespace backreel::detail

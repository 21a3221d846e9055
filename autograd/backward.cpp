#include <backreel/autograd.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "apply.h"
#include "checks.h"
#include "copy.h"
#include "copy_kernel.h"
#include "sum_so_far.h"
#include "tape.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("backward");

void accumulate(Tensor& total, Tensor addend) {
  if (!total.defined()) {
    total = std::move(addend);
    return;
  }
  const Tensor& reusable = is_spare(total) ? total : addend;
  Tensor sum = is_spare(reusable) ? reusable : allocate_like(total, total.shape());
  map_into(sum, AddFloats{sum.dtype()}, total, addend);
  total = std::move(sum);
}

void deliver(Leaf& leaf, Tensor grad) {
  const std::scoped_lock lock(leaf.mutex);
  if (!leaf.grad.defined() && !is_spare(grad)) grad = copy_of(grad);
  accumulate(leaf.grad, std::move(grad));
}

}  // namespace

// The gradients that wait for their records. They live here, not in the records, so that passes can
// share records.
class detail::PendingGrads {
 public:
  void add(const Edge& edge, Tensor grad) {
    const DType dtype = grad_dtype_at(edge);
    if (grad.dtype() != dtype) grad = dense(grad, dtype);
    if (grad.requires_grad()) grad = grad.detach();
    Tensors& grads = by_record_[edge.record.get()];
    grads.resize(edge.record->outputs.size());
    accumulate(grads[edge.output], std::move(grad));
  }

  // Empty where none arrived.
  Tensors take(const Record& record) {
    auto node = by_record_.extract(&record);
    return node ? std::move(node.mapped()) : Tensors{};
  }

  Tensor take_if_plain(const Edge& edge) {
    const auto found = by_record_.find(edge.record.get());
    if (found == by_record_.end()) return {};
    Tensor& sum = found->second[edge.output];
    const bool plain =
        sum.defined() && sum.is_contiguous() && sum.dtype() == edge.record->outputs[edge.output].dtype;
    return plain ? std::exchange(sum, {}) : Tensor{};
  }

 private:
  std::unordered_map<const Record*, Tensors> by_record_;
};

bool detail::is_spare(const Tensor& tensor) {
  return TensorImpl::is_sole_owner(tensor) && tensor.is_contiguous() &&
         byte_count(tensor) == TensorImpl::of(tensor).storage->bytes;
}

Tensor detail::take_sum_so_far(const BackwardContext& context, size_t input) {
  return context.needs(input) ? context.pending_.take_if_plain(context.record_.inputs[input]) : Tensor{};
}

namespace {

void replay(const Record& record, PendingGrads& pending) {
  Tensors grads = pending.take(record);
  if (std::ranges::none_of(grads, &Tensor::defined)) return;
  if (record.leaf) return deliver(*record.leaf, std::move(grads[0]));

  // Assigning drops the outputs' gradients, which leaves those passed straight through with one owner.
  grads = record.run(grads, pending);
  for (size_t input = 0; input < grads.size(); ++input) {
    const Edge& edge = record.inputs[input];
    Tensor grad = std::move(grads[input]);
    if (edge.record && grad.defined()) pending.add(edge, std::move(grad));
  }
}

void check_tracked(const Tensor& result) {
  check.defined("the result", result);
  check.that(result.requires_grad(), about(result),
             " is not tracked: no input requires grad, it was made under NoGrad, or it comes from a gradient "
             "(higher-order gradients are not supported)");
}

}  // namespace

void Tensor::backward() const { backward(BackwardOptions{}); }

void Tensor::backward(const BackwardOptions& options) const {
  check_tracked(*this);
  check.that(numel() == 1, "without grad_output the result must have one element, but is ", about(*this));
  backward(filled(shape(), dtype(), device(), 1), options);
}

void Tensor::backward(const Tensor& grad_output, const BackwardOptions& options) const {
  check_tracked(*this);
  check.alike("grad_output", grad_output, "the result", *this);
  check.that(grad_output.shape() == shape(), "grad_output must have the shape of the result, but they are ",
             about(grad_output), " and ", about(*this));

  const Edge root = impl_->source;
  const std::vector<std::shared_ptr<Record>> records = reachable_from(root.record);
  for (const auto& record : records) record->check_runnable();

  const NoGrad no_grad;
  PendingGrads pending;
  pending.add(root, grad_output);
  for (const auto& record : records) {
    replay(*record, pending);
    if (!options.retain_tape) record->release();
  }
}

}  // namespace backreel

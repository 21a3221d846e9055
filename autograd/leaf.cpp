#include <backreel/tensor.h>

#include "autograd/graph/captured_grads.h"
#include "autograd/tape.h"
#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"

namespace backreel {
namespace {

using namespace detail;

Leaf* existing_leaf(const Checks& check, const Tensor& tensor) {
  check.defined("the tensor", tensor);
  const std::shared_ptr<Record>& record = TensorImpl::of(tensor).source.record;
  return record ? record->leaf.get() : nullptr;
}

Leaf& leaf_of(const Checks& check, const Tensor& tensor) {
  check.floating("the tensor", tensor);
  Edge& source = TensorImpl::of(tensor).source;
  if (!source.record) source.record = std::make_shared<Record>(tensor);
  check.that(tensor.is_leaf(), "the tensor must be a leaf, but ", about(tensor), " is the result of ",
             source.record->name, ". Call detach() on it first");
  return *source.record->leaf;
}

}  // namespace

bool Tensor::is_leaf() const {
  return existing_leaf(Checks("is_leaf"), *this) != nullptr || !impl_->source.record;
}

Tensor& Tensor::set_requires_grad(bool on) {
  constexpr Checks check("set_requires_grad");
  check.defined("the tensor", *this);
  if (on == requires_grad()) return *this;
  leaf_of(check, *this);
  impl_->requires_grad = on;
  return *this;
}

Tensor Tensor::grad() const {
  Leaf* leaf = existing_leaf(Checks("grad"), *this);
  if (leaf == nullptr) return {};
  note_grad_use(impl_->source.record, GradUse::read);
  const std::scoped_lock lock(leaf->mutex);
  const Tensor& grad = leaf->grad.read(leaf->grad_dtype);
  // The next replay would overwrite it. Copying only now costs nothing in steps that never read a gradient.
  if (grad.defined() && TensorImpl::of(grad).storage->is_replayed) leaf->grad.visible = copy_of(grad);
  return grad;
}

LeafGradient detail::grad_to_add_to(const Tensor& leaf) {
  const std::shared_ptr<Record>& record = TensorImpl::of(leaf).source.record;
  note_grad_use(record, GradUse::add);
  const std::scoped_lock lock(record->leaf->mutex);
  LeafGradient& grad = record->leaf->grad;
  if (grad.accumulates_in_f32()) grad.widen();
  return grad;
}

void detail::replace_grad(const Tensor& leaf, LeafGradient grad) {
  const std::shared_ptr<Record>& record = TensorImpl::of(leaf).source.record;
  note_grad_use(record, GradUse::drop);
  const std::scoped_lock lock(record->leaf->mutex);
  record->leaf->grad = std::move(grad);
}

void Tensor::set_grad(const Tensor& grad) {
  constexpr Checks check("set_grad");
  const Span span(check.op());
  const DType grad_dtype = leaf_of(check, *this).grad_dtype;
  check.that(grad.defined(), "the gradient is undefined; to drop one, call clear_grad()");
  check.same_device("the tensor", *this, "its gradient", grad);
  check.that(grad.shape() == shape() && (grad.dtype() == dtype() || grad.dtype() == grad_dtype),
             "the gradient must be ", grad_dtype, shape(), ", but is ", about(grad));
  replace_grad(*this, {.visible = copy_of(grad, grad_dtype, device())});
}

void Tensor::clear_grad() {
  if (existing_leaf(Checks("clear_grad"), *this) != nullptr) replace_grad(*this, {});
}

void Tensor::set_grad_dtype(DType grad_dtype) {
  constexpr Checks check("set_grad_dtype");
  Leaf& leaf = leaf_of(check, *this);
  check.that(grad_dtype == dtype() || (grad_dtype == f32 && is_16_bit_float(dtype())),
             "the dtype must be the tensor's own, or f32 for a 16-bit tensor, but is ", grad_dtype, " for ",
             about(*this));
  note_grad_use(impl_->source.record, GradUse::read);
  const std::scoped_lock lock(leaf.mutex);
  if (leaf.grad.defined() && grad_dtype != leaf.grad_dtype) {
    leaf.grad.widen();
    leaf.grad = {.visible = dense(leaf.grad.f32_sum, grad_dtype)};
  }
  leaf.grad_dtype = grad_dtype;
}

}  // namespace backreel

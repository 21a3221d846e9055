#include "autograd/in_place.h"

#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

void check_untracked(const Checks& check, std::string_view role, const Tensor& tensor) {
  check.defined(role, tensor);
  check.that(!is_tracked(tensor), "a write in place is not recorded, so ", role, " must be untracked, but ",
             about(tensor), " requires grad. Use NoGrad or detach()");
}

void fill_in_place(const Checks& check, const Tensor& destination, double value) {
  const Span span(check.op());
  check_writable(check, destination);
  check.holds(destination.dtype(), value);
  mark_written(destination);
  fill(destination, value);
}

}  // namespace

void detail::check_writable(const Checks& check, const Tensor& destination) {
  check_untracked(check, "the destination", destination);
  check.that(!repeats_elements(destination),
             "each position of the destination must have its own element, but ", about(destination),
             " is expanded or may overlap itself, with strides ", destination.strides(),
             ". Write to a clone()");
}

Tensor& Tensor::zero_() {
  fill_in_place(Checks("zero_"), *this, 0);
  return *this;
}

Tensor& Tensor::fill_(double value) {
  fill_in_place(Checks("fill_"), *this, value);
  return *this;
}

Tensor& Tensor::copy_(const Tensor& source) {
  constexpr Checks check("copy_");
  const Span span(check.op());
  check_writable(check, *this);
  check_untracked(check, "the source", source);
  check.that(broadcast_strides(source.shape(), source.strides(), shape()).has_value(),
             "the source must broadcast to the destination, but they are ", about(source), " and ",
             about(*this));
  mark_written(*this);
  copy_into(*this, may_overlap(*this, source) ? copy_of(source) : source);
  return *this;
}

}  // namespace backreel

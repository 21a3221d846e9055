#include "parameters.h"

#include <unordered_map>

#include "sums.h"

namespace backreel::detail {

void check_parameters(const Checks& check, const Tensors& parameters) {
  check.that(!parameters.empty(), "there must be a parameter, but the list is empty");
  std::unordered_map<const TensorImpl*, size_t> positions;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor& parameter = parameters[i];
    check.that(parameter.defined(), "parameter ", i, " is undefined");
    check.that(
        parameter.is_leaf(), "parameter ", i, " (", about(parameter),
        ") is the result of an op, not a leaf, so it would get no gradient. Scale or move it first, then "
        "call detach().set_requires_grad()");
    const auto [first, is_new] = positions.emplace(&TensorImpl::of(parameter), i);
    check.that(is_new, "parameter ", i, " (", about(parameter), ") repeats parameter ", first->second,
               ". List a shared parameter once");
  }
}

Parameters::Parameters(const Checks& check, Tensors values, size_t averages_each) {
  check_parameters(check, values);
  for (Tensor& value : values) {
    check.that(value.requires_grad(), "parameter ", entries_.size(), " (", about(value),
               ") is not tracked. Call set_requires_grad() on it, or leave it out");
    check.that(!repeats_elements(value), "parameter ", entries_.size(), " (", about(value),
               ") is an expanded view, whose elements repeat. Use a clone()");
    const DType wide = wide_dtype(value.dtype());
    const auto zeros = [&] { return filled(value.shape(), wide, value.device(), 0); };
    Entry entry;
    if (wide != value.dtype()) entry.master = zeros();
    for (size_t i = 0; i < averages_each; ++i) entry.averages.push_back(zeros());
    entry.value = std::move(value);
    entries_.push_back(std::move(entry));
  }
}

void Parameters::clear_grads() {
  for (Entry& entry : entries_) entry.value.clear_grad();
}

}  // namespace backreel::detail

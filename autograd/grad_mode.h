#pragma once

#include <backreel/autograd.h>

namespace backreel::detail {

// Turns recording on for a scope, even inside NoGrad.
class EnableGrad {
 public:
  [[nodiscard]] EnableGrad();
  EnableGrad(const EnableGrad&) = delete;
  EnableGrad& operator=(const EnableGrad&) = delete;
  ~EnableGrad();

 private:
  bool was_enabled_;
};

// Whether an op called now would record a gradient for this input.
inline bool is_tracked(const Tensor& input) { return input.requires_grad() && is_grad_enabled(); }

// For a Recording's `saved`: keeps a tensor only if the gradient that reads it will be wanted.
inline Tensor keep_for(const Tensor& input, const Tensor& kept) {
  return is_tracked(input) ? kept : Tensor{};
}

}  // namespace backreel::detail

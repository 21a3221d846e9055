#pragma once

#include <string>
#include <vector>

#include "core/tensor/checks.h"
#include "core/tensor/generator.h"

namespace backreel::detail {

// Calls a function under test repeatedly, with the same random numbers, and restores the caller's generator.
class GradcheckRunner {
 public:
  GradcheckRunner(const Checks& check, const Function& function, const Tensors& inputs);
  GradcheckRunner(const GradcheckRunner&) = delete;
  GradcheckRunner& operator=(const GradcheckRunner&) = delete;
  ~GradcheckRunner() { set_generator_state(callers_state_); }

  // The positions of the inputs whose gradients are checked.
  const std::vector<size_t>& checked() const { return checked_; }

  Tensor forward(const Tensors& inputs) const;

  struct Outcome {
    Tensor output;
    Tensor grad_output;
    Tensors grads;  // One for each checked input; zeros where backward gave none.
  };
  // Without a grad_output it draws a fixed, random one.
  Outcome forward_and_backward(Tensors inputs, const Tensor& grad_output = {}) const;

  // An error that says how the inputs were changed, which is the likely cause of `error`.
  [[noreturn]] void fail_with_converted_inputs(std::string_view conversion, const Error& error) const;

 private:
  Checks check_;
  const Function& function_;
  GeneratorState callers_state_ = generator_state();
  std::vector<size_t> checked_;
};

inline std::string gradient_name(size_t input) { return message("grad of input ", input); }

}  // namespace backreel::detail

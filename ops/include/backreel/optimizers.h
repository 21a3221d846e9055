#pragma once

#include <backreel/tensor.h>

#include <memory>

// Optimizers refuse a parameter that is untracked, is not a leaf or shares memory with another, and skip one
// that has no gradient. They keep f32 masters of 16-bit parameters, and refresh one whose parameter was
// written from outside.
namespace backreel {

namespace detail {
class Parameters;
}

/// What SGD and AdamW share. An optimizer of your own does not derive from it: to checkpoint one, list its
/// tensors as parameters.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Updates each parameter in place, from its gradient. If one is not finite or would overflow, it changes
  /// nothing and throws: on a GPU, at the next blocking call.
  virtual void step() = 0;
  /// Drops the gradients, so that grad() is undefined.
  void zero_grad();
  /// The learning rate.
  double lr() const;
  /// For the steps from now on, captured ones too.
  void set_lr(double lr);

 private:
  friend class SGD;
  friend class AdamW;
  friend class detail::Parameters;

  Optimizer() = default;
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  std::shared_ptr<detail::Parameters> parameters_;
};

/// As PyTorch's, with the decay added to the gradient.
struct SGDOptions {
  double lr = 1e-3, momentum = 0, weight_decay = 0;
};

/// Gradient descent, with momentum.
class SGD : public Optimizer {
 public:
  explicit SGD(const Tensors& parameters, const SGDOptions& options = {});

  void step() override;

 private:
  SGDOptions options_;
};

/// As PyTorch's.
struct AdamWOptions {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;
};

/// Adam, with weight decay that is applied to the parameter itself.
class AdamW : public Optimizer {
 public:
  explicit AdamW(const Tensors& parameters, const AdamWOptions& options = {});

  void step() override;

 private:
  AdamWOptions options_;
};

/// Scales the gradients so that their joint 2-norm is at most `max_norm`, without waiting for the device.
/// Returns the norm from before, as an f64 scalar on the parameters' device. If that is not finite, the
/// gradients stay as they are.
Tensor clip_grad_norm(const Tensors& parameters, double max_norm);

}  // namespace backreel

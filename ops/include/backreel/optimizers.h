#pragma once

#include <backreel/tensor.h>

#include <memory>
#include <vector>

// Optimizers refuse a parameter that is untracked, repeated or not a leaf, and skip one that has no gradient.
// They keep f32 masters of 16-bit parameters, and refresh one whose parameter was written from outside.
namespace backreel {

namespace detail {
class Parameters;
}

/// What SGD and AdamW share. To checkpoint an optimizer of your own, list its tensors as parameters.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  virtual void step() = 0;
  /// Drops the gradients, so that grad() is undefined.
  void zero_grad();
  double lr() const;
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

struct SGDOptions {
  double lr = 1e-3, momentum = 0, weight_decay = 0;
};

class SGD : public Optimizer {
 public:
  explicit SGD(std::vector<Tensor> parameters, const SGDOptions& options = {});

  void step() override;

 private:
  SGDOptions options_;
};

struct AdamWOptions {
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;
};

class AdamW : public Optimizer {
 public:
  explicit AdamW(std::vector<Tensor> parameters, const AdamWOptions& options = {});

  void step() override;

 private:
  AdamWOptions options_;
};

/// Scales the gradients so that their joint 2-norm is at most `max_norm`, without waiting for the device.
/// Returns the norm from before, as an f64 scalar on the parameters' device.
Tensor clip_grad_norm(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace backreel

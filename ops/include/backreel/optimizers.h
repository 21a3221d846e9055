#pragma once

#include <backreel/tensor.h>

#include <cstddef>
#include <memory>
#include <vector>

namespace backreel {

namespace detail {
class OptimizerState;
}

/// Some of an optimizer's parameters, with options of their own. Errors number the parameters through all the
/// groups, in order.
template <class Hyperparameters>
struct ParameterGroup {
  Tensors parameters;            ///< May be empty, unless every group's is.
  Hyperparameters options = {};  ///< One that is left out has its default, not another group's value.
};

/// The base of SGD and AdamW. They skip a parameter that has no gradient. They keep f32 master weights for
/// 16-bit parameters, and refresh them when something else writes to the parameter.
///
/// A custom optimizer does not derive from it: to save one in a checkpoint, list its tensors as parameters.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// Updates each parameter in place. If a gradient is not finite or would cause an overflow, it changes
  /// nothing in any group and throws: on a GPU, at the next blocking call.
  virtual void step() = 0;
  /// clip_grad_norm() on all the parameters and then step(), in fewer passes over memory. The update scales
  /// each gradient as it reads it, so grad() stays as it is. Returns the norm before clipping.
  virtual Tensor clip_and_step(double max_norm) = 0;
  /// Drops the gradients, so that grad() is undefined.
  void zero_grad();
  /// The learning rate that all the parameters share. It throws if the groups' rates differ.
  double lr() const;
  /// Sets that rate for all later steps, including replays of captured ones. If the groups' rates differ it
  /// throws, rather than lose the difference.
  void set_lr(double lr);

  /// The number of parameter groups. A plain list of parameters is one group.
  std::size_t group_count() const;
  /// @{ As lr() and set_lr(), for one group.
  double group_lr(std::size_t group) const;
  void set_group_lr(std::size_t group, double lr);
  /// @}

 private:
  friend class SGD;
  friend class AdamW;
  friend class detail::OptimizerState;

  Optimizer() = default;
  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  std::shared_ptr<detail::OptimizerState> parameters_;
};

/// The hyperparameters of SGD.
struct SGDOptions {
  /// @{ As in `torch.optim.SGD`. The weight decay is added to the gradient.
  double lr = 1e-3, momentum = 0, weight_decay = 0;
  /// @}
};

/// Gradient descent, with momentum.
class SGD : public Optimizer {
 public:
  /// Refuses a parameter that is untracked, is not a leaf or shares memory with another.
  explicit SGD(const Tensors& parameters, const SGDOptions& options = {});
  /// The same, in groups. It is a template only so that braces which fit both mean a list of tensors.
  template <class = void>
  explicit SGD(const std::vector<ParameterGroup<SGDOptions>>& groups);

  void step() override;
  Tensor clip_and_step(double max_norm) override;

 private:
  std::vector<SGDOptions> options_;  // By group.
};

/// The hyperparameters of AdamW.
struct AdamWOptions {
  /// @{ As in `torch.optim.AdamW`.
  double lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 1e-2;
  /// @}
};

/// Adam with decoupled weight decay.
class AdamW : public Optimizer {
 public:
  /// Refuses a parameter that is untracked, is not a leaf or shares memory with another.
  explicit AdamW(const Tensors& parameters, const AdamWOptions& options = {});
  /// The same, in groups. It is a template only so that braces which fit both mean a list of tensors.
  template <class = void>
  explicit AdamW(const std::vector<ParameterGroup<AdamWOptions>>& groups);

  void step() override;
  Tensor clip_and_step(double max_norm) override;

 private:
  std::vector<AdamWOptions> options_;  // By group.
};

/// Scales the gradients so that their joint 2-norm is at most `max_norm`, without waiting for the device.
/// Returns the norm before clipping, as an f64 scalar on the parameters' device. If that is not finite, the
/// gradients stay as they are.
Tensor clip_grad_norm(const Tensors& parameters, double max_norm);

}  // namespace backreel

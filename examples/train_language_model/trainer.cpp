#include "trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lm {
namespace {

// The learning rate: a linear warm-up, then a linear decay to zero.
double rate_at(std::int64_t step, const Size& size) {
  constexpr double kWarmUpSteps = 30;
  const auto done = static_cast<double>(step);
  return size.rate * std::min((done + 1) / kWarmUpSteps, 1 - (done / static_cast<double>(size.steps)));
}

// Each byte's target is the byte after it.
std::pair<br::Tensor, br::Tensor> batch_at(std::string_view text, const br::Tensor& starts,
                                           std::int64_t length) {
  const std::vector<std::int64_t> offsets = starts.to_vector<std::int64_t>();
  return {windows_of(text, offsets, length), windows_of(text.substr(1), offsets, length)};
}

double finite(double loss, const std::string& which) {
  if (!std::isfinite(loss)) throw SharedError(which + " is not finite: training has diverged");
  return loss;
}

}  // namespace

Trainer::Trainer(const Model& model, const Size& size, const SplitText& text, const Method& method,
                 const br::Communicator& ranks)
    : model_(model),
      size_(size),
      text_(text),
      ranks_(ranks),
      share_(share_of(size.batch, ranks)),
      parallel_(ranks, model.parameters(), {.share = static_cast<double>(share_.count())}),
      optimizer_(model.parameter_groups()) {
  update_ = [this, options = ForwardOptions{.recompute = method.recompute}](const br::Tensors& batch) {
    const br::Tensor loss = loss_of(batch[0], batch[1], options);
    parallel_.backward(loss);
    optimizer_.step();
    optimizer_.zero_grad();
    return loss.detach();
  };
  if (method.capture) update_ = br::capture(model.device(), update_);
}

// Indices may stay on the CPU, wherever the model is.
br::Tensor Trainer::loss_of(const br::Tensor& inputs, const br::Tensor& targets,
                            const ForwardOptions& options) const {
  return br::cross_entropy(model_.logits(inputs, options).reshape({-1, kVocabulary}), targets.reshape({-1}));
}

br::Tensor Trainer::train_on_batch(const br::Tensor& inputs, const br::Tensor& targets) {
  optimizer_.set_lr(rate_at(state_.step++, size_));
  return update_({inputs, targets});
}

double Trainer::sum_over_ranks(double own) const {
  const br::Tensor sum = br::tensor(std::vector{own});
  ranks_.all_reduce(sum);
  return sum.item<double>();
}

// Every rank draws the whole batch, so a run does not depend on their number, and nor does its checkpoint.
double Trainer::step() {
  const br::Tensor starts = br::randint(0, std::ssize(text_.training) - size_.length, {size_.batch});
  const auto [inputs, targets] =
      batch_at(text_.training, starts.slice(0, share_.begin, share_.end), size_.length);
  // The only point at which the host waits for the device.
  const auto loss = train_on_batch(inputs, targets).item<double>();
  const double weight = static_cast<double>(share_.count()) / static_cast<double>(size_.batch);
  return finite(sum_over_ranks(weight * loss), "the loss at step " + std::to_string(state_.step));
}

double Trainer::held_out_loss() const {
  const br::NoGrad no_grad;
  const std::int64_t windows = (std::ssize(text_.held_out) - 1) / size_.length;
  double total = 0;
  for (std::int64_t first = share_.begin; first < windows; first += size_.batch) {
    const br::Tensor starts =
        br::arange(first, std::min(first + share_.count(), windows)) * static_cast<double>(size_.length);
    const auto [inputs, targets] = batch_at(text_.held_out, starts, size_.length);
    total += loss_of(inputs, targets, {}).item<double>() * static_cast<double>(starts.numel());
  }
  return finite(sum_over_ranks(total) / static_cast<double>(windows), "the held-out loss");
}

}  // namespace lm

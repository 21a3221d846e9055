#pragma once

#include "model.h"
#include "ranks.h"
#include "text.h"

namespace lm {

// How a step is run. Neither choice changes a bit of the result.
struct Method {
  bool capture = true;     // On a GPU, replays the step as one graph.
  bool recompute = false;  // Activation checkpointing: backward recomputes each layer.
};

class Trainer {
 public:
  // The model and the text must outlive the trainer. The ranks split each batch, and make every call
  // together.
  Trainer(const Model& model, const Size& size, const SplitText& text, const Method& method = {},
          const br::Communicator& ranks = br::Communicator::self());
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // One update, from bytes and the next byte of each, both [this rank's share, length]. Returns their loss
  // without waiting for it.
  br::Tensor train_on_batch(const br::Tensor& inputs, const br::Tensor& targets);

  // Trains on one batch of random windows, and returns its loss. Throws if that is not finite.
  double step();

  // In nats a byte, over windows that do not overlap.
  double held_out_loss() const;

  // To save, or to load into.
  br::TrainingState& state() { return state_; }

 private:
  br::Tensor loss_of(const br::Tensor& inputs, const br::Tensor& targets,
                     const ForwardOptions& options) const;
  double sum_over_ranks(double own) const;

  const Model& model_;
  Size size_;
  SplitText text_;
  br::Communicator ranks_;
  Share share_;
  br::DataParallel parallel_;
  br::AdamW optimizer_;
  br::Function update_;  // From inputs and targets to the loss.
  br::TrainingState state_{.parameters = model_.named_parameters(), .optimizers = {&optimizer_}};
};

}  // namespace lm

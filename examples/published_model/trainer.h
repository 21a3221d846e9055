#pragma once

#include "model.h"

namespace published {

struct TrainerOptions {
  std::int64_t steps = 1;  // Over which the learning rate rises and falls.
  double lr = 1e-4;        // At its peak.
  bool recompute = false;  // Activation checkpointing, which changes no bit of the result.
};

// AdamW with clipping, on the model's parameters.
class Trainer {
 public:
  // The model must outlive it.
  Trainer(const Model& model, const TrainerOptions& options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // One update on tokens [batch, length + 1], each the target of the one before it. Returns their loss
  // without waiting for it.
  br::Tensor step(const br::Tensor& windows);
  double step_and_wait(const br::Tensor& windows);

  // To save, or to load into.
  br::TrainingState& state() { return state_; }

 private:
  TrainerOptions options_;
  br::AdamW optimizer_;
  br::Function update_;  // From windows to the loss: on a GPU, one graph.
  br::TrainingState state_;
};

// In nats a token, over consecutive windows of `length` from tokens [count].
double mean_loss(const Model& model, const br::Tensor& tokens, std::int64_t length);

// Applies a trainer's checkpoint to the model that it began from, in f32 on the CPU. Weights that were
// trained in 16 bits take their f32 masters, and keep the low bits that they had.
void load_trained(const std::filesystem::path& checkpoint, const Model& model);

}  // namespace published

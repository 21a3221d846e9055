#pragma once

#include "tests/support/testing.h"

namespace backreel::testing {

struct BatchShape {
  int64_t tokens, sequences, experts;
};

// A mixture of experts that learns to repeat its tokens, with every kind of op that a training step may have.
class SmallTrainer {
 public:
  static constexpr int64_t kMaxExperts = 8;

  struct Setup {
    Device device;
    DType dtype = f32;
    bool is_captured = false;
    int64_t width = 16;
  };

  // It restarts the generator, so all trainers of one setup begin alike.
  explicit SmallTrainer(const Setup& setup) : setup_(setup), optimizer_(make_parameters(), {.lr = 0.01}) {
    step_ = [this](const Tensors& batch) { return learn(batch); };
    if (setup.is_captured) step_ = capture(setup.device, step_);
  }
  SmallTrainer(const SmallTrainer&) = delete;
  SmallTrainer& operator=(const SmallTrainer&) = delete;

  // The tokens and their boundaries on the CPU, then a cache, and a bias for each expert that takes part.
  Tensors draw_batch(const BatchShape& shape) const {
    return {randint(0, kVocabulary, {shape.tokens}), tensor(any_boundaries(shape.tokens, shape.sequences)),
            normal({shape.sequences, setup_.width}, setup_.device, setup_.dtype),
            normal({shape.experts}, setup_.device, setup_.dtype)};
  }

  // The loss, the gradients' norm and the next cache.
  Tensors step(const Tensors& batch) { return step_(batch); }
  void zero_grad() { optimizer_.zero_grad(); }

  const Tensors& parameters() const { return parameters_; }

 private:
  static constexpr int64_t kVocabulary = 16;

  Tensors make_parameters() {
    manual_seed(0);
    const auto draw = [this](const Shape& shape) {
      return normal(shape, setup_.device, setup_.dtype) * 0.25;
    };
    const auto add = [this](const Tensor& values) { return parameters_.emplace_back(leaf(values)); };
    const int64_t width = setup_.width;
    table_ = add(draw({kVocabulary, width}));
    gain_ = add(draw({width}) + 1);
    router_ = add(draw({width, kMaxExperts}));
    experts_ = add(draw({kMaxExperts, width, width}));
    codes_ = add(draw({kVocabulary, width}));
    // The optimizer has to update a copy of this one.
    head_ = add(draw({kVocabulary, width}).transpose(0, 1));
    return parameters_;
  }

  Tensor moe(const Tensor& x, const Tensor& bias) const {
    const int64_t count = bias.numel();
    const Tensor normed = rms_norm(x, gain_);
    const TopK chosen = topk(matmul(normed, router_.slice(1, 0, count)) + bias, 2);
    const Routing routing(chosen.indices, count);
    const Tensor answers = gmm(routing.dispatch(normed), experts_.slice(0, 0, count), routing.batch_sizes(),
                               {.activation = Activation::relu});
    return routing.combine(answers, softmax(chosen.values, -1), x);
  }

  Tensors learn(const Tensors& batch) {
    const Tensor& tokens = batch[0];
    const Shifted shifted = token_shift_cached(embedding(tokens, table_).unsqueeze(0),
                                               {.cu_seqlens = batch[1], .cache = batch[2]});
    const Tensor x =
        checkpoint([this](const Tensors& in) { return moe(in[0], in[1]); }, {shifted.y.squeeze(0), batch[3]});
    const Tensor loss = cross_entropy(matmul(x + embedding(nearest(x, codes_), codes_), head_), tokens);
    loss.backward();
    // First, because an allocation of our own could otherwise fail once the step has been taken.
    Tensors results{loss.detach(), clip_grad_norm(parameters_, 0.5), shifted.cache.detach()};
    optimizer_.step();
    optimizer_.zero_grad();
    return results;
  }

  Setup setup_;
  Tensors parameters_;
  Tensor table_, gain_, router_, experts_, codes_, head_;
  AdamW optimizer_;
  MultiFunction step_;
};

}  // namespace backreel::testing

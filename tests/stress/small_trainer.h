#pragma once

#include <optional>

#include "tests/stress/small_transformer.h"
#include "tests/support/testing.h"

namespace backreel::testing {

struct BatchShape {
  int64_t tokens, sequences, experts;
};

// A mixture of experts or a transformer that learns to repeat its tokens. Between them they have every kind
// of op that a training step may have.
class SmallTrainer {
 public:
  static constexpr int64_t kMaxExperts = 8;

  struct Setup {
    Device device;
    DType dtype = f32;
    bool is_captured = false;
    bool is_transformer = false;
    int64_t width = 16;  // Of the mixture.
  };

  // It restarts the generator, so all trainers of one setup begin alike.
  explicit SmallTrainer(const Setup& setup) : setup_(setup), optimizer_(in_groups(make_parameters())) {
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

  // The loss, the mixture's next cache and the gradients' norm.
  Tensors step(const Tensors& batch) { return step_(batch); }
  void zero_grad() { optimizer_.zero_grad(); }

  const Tensors& parameters() const { return parameters_; }

 private:
  static constexpr int64_t kVocabulary = SmallTransformer::kVocabulary;

  static std::vector<ParameterGroup<AdamWOptions>> in_groups(const Tensors& parameters) {
    std::vector<ParameterGroup<AdamWOptions>> groups{{{}, {.lr = 0.01}},
                                                     {{}, {.lr = 0.01, .weight_decay = 0}}};
    for (const Tensor& one : parameters) groups[one.dim() == 1 ? 1 : 0].parameters.push_back(one);
    return groups;
  }

  Tensors make_parameters() {
    manual_seed(0);
    if (setup_.is_transformer) {
      parameters_ =
          transformer_.emplace(Options{.dtype = setup_.dtype, .device = setup_.device}, 0.1).parameters();
      return parameters_;
    }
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

  Tensors forward(const Tensors& batch) const {
    const Tensor& tokens = batch[0];
    if (transformer_) return {transformer_->loss(tokens.unsqueeze(0), batch[1])};
    const Shifted shifted = token_shift_cached(embedding(tokens, table_).unsqueeze(0),
                                               {.cu_seqlens = batch[1], .cache = batch[2]});
    const Tensor x =
        checkpoint([this](const Tensors& in) { return moe(in[0], in[1]); }, {shifted.y.squeeze(0), batch[3]});
    return {cross_entropy(matmul(x + embedding(nearest(x, codes_), codes_), head_), tokens), shifted.cache};
  }

  Tensors learn(const Tensors& batch) {
    Tensors results = forward(batch);
    results[0].backward();
    for (Tensor& result : results) result = result.detach();
    // First, because an allocation of our own could otherwise fail once the step has been taken.
    results.push_back(clip_grad_norm(parameters_, 0.5));
    setup_.is_transformer ? void(optimizer_.clip_and_step(0.25)) : optimizer_.step();
    optimizer_.zero_grad();
    return results;
  }

  Setup setup_;
  Tensors parameters_;
  Tensor table_, gain_, router_, experts_, codes_, head_;
  std::optional<SmallTransformer> transformer_;
  AdamW optimizer_;
  MultiFunction step_;
};

}  // namespace backreel::testing

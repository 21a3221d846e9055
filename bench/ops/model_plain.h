#pragma once

#include "examples/published_model/model.h"

// A model in elementary ops and in f32. It has no cache, and every expert sees every token.
namespace bench {

namespace br = backreel;

// The logits [count, vocabulary] that follow each of the last `count` of tokens [length].
br::Tensor plain_logits(const published::Model& model, const br::Tensor& tokens, std::int64_t count);

// The mean loss on tokens [batch, length + 1], each the target of the one before it.
double plain_loss(const published::Model& model, const br::Tensor& windows);

}  // namespace bench

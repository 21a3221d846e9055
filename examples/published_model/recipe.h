#pragma once

#include "flags.h"
#include "tokens.h"
#include "weights.h"

namespace published {

// All that decides a fine-tuned model, beside the model and the text that it starts from.
struct Recipe {
  std::int64_t steps, batch, length, lora_rank;
  double lr;
  br::DType dtype;
  std::uint64_t seed;
};

// The flags, with their defaults filled in.
Recipe recipe_for(const FinetuneFlags& flags, const Corpus& corpus, br::Device device);

// The recipe by the names of its flags, with hashes of the tokens and of the weights. A run's files carry it.
br::Metadata fingerprint_of(const Recipe& recipe, const Corpus& corpus, const WeightFiles& weights);

}  // namespace published

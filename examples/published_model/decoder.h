#pragma once

#include <span>

#include "model.h"

namespace published {

struct Sampling {
  double temperature = 0;  // 0 is greedy.
  double top_p = 1;        // Only the fewest, likeliest tokens that have this much probability are drawn.
};

// A token for logits [vocabulary], as i64 [1]. It does not wait for the device, so it gives -1 if the largest
// logit is not finite.
br::Tensor choose_token(const br::Tensor& logits, const Sampling& sampling);

// Continues one sequence, a token at a time.
class Decoder {
 public:
  // A longer prompt is read in chunks, which bounds the memory of its activations.
  static constexpr std::int64_t kChunk = 2048;

  // The model must outlive it. It can be fed `capacity` tokens in all.
  Decoder(const Model& model, std::int64_t capacity, const Sampling& sampling = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // Appends a prompt, or the token that it last chose, and chooses the next. Throws if the logits overflow.
  std::int32_t feed(std::span<const std::int32_t> tokens);

 private:
  br::Tensor choose_after(const br::Tensor& tokens);

  const Model& model_;
  Sampling sampling_;
  Cache cache_;
  br::Function step_;  // choose_after for one token: on a GPU, one graph.
};

}  // namespace published

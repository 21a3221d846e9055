#include "decoder.h"

#include <cmath>
#include <stdexcept>

namespace published {
namespace {

// NaN counts as the largest.
br::Tensor if_finite(const br::Tensor& largest_logit, const br::Tensor& token) {
  return br::where(br::abs(largest_logit) < HUGE_VAL, token, -1);
}

}  // namespace

// One uniform number picks a token from the running sum of the probabilities, likeliest first. They are not
// normalized: top_p is scaled by their total instead.
br::Tensor choose_token(const br::Tensor& logits, const Sampling& sampling) {
  if (sampling.temperature == 0) {
    const auto [largest, token] = br::max(logits, 0, true);
    return if_finite(largest, token);
  }
  const auto [values, tokens] = br::sort(logits, {.descending = true});
  const br::Tensor scores = values.to(br::f64);
  const br::Tensor largest = scores.slice(0, 0, 1);
  const br::Tensor sums = br::cumsum(br::exp((scores - largest) / sampling.temperature), 0);
  const br::Tensor total = sums.slice(0, -1);
  const br::Tensor kept = br::min(br::where(sums >= total * sampling.top_p, sums, total));
  const br::Tensor rank = br::sum(sums < kept * br::rand({1}, sums.options()), 0, true);
  return if_finite(largest, br::index_select(tokens, 0, rank));
}

Decoder::Decoder(const Model& model, std::int64_t capacity, const Sampling& sampling)
    : model_(model),
      sampling_(sampling),
      cache_(model.new_cache(capacity)),
      step_([this](const br::Tensors& token) { return choose_after(token[0]); }) {
  // The CPU has no graph to gain by, and would only pay for capture's checks.
  if (model.device().is_cuda()) step_ = br::capture(model.device(), step_);
}

br::Tensor Decoder::choose_after(const br::Tensor& tokens) {
  return choose_token(model_.next_logits(tokens, cache_), sampling_);
}

std::int32_t Decoder::feed(std::span<const std::int32_t> tokens) {
  br::Tensor rest = br::tensor(std::vector(tokens.begin(), tokens.end())).unsqueeze(0);
  for (; rest.size(1) > kChunk; rest = rest.slice(1, kChunk)) {
    model_.next_logits(rest.slice(1, 0, kChunk), cache_);
  }
  const auto token = (tokens.size() == 1 ? step_({rest}) : choose_after(rest)).item<std::int32_t>();
  if (token < 0) {
    throw std::runtime_error(
        "the logits are not finite: a weight is not, or the dtype is too narrow. Try --dtype f32");
  }
  return token;
}

}  // namespace published

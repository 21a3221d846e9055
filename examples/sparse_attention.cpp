// Causal attention in which each query reads only the keys that a cheap indexer ranks highest.
#include <backreel/backreel.h>

#include <cmath>
#include <iostream>
#include <limits>

namespace br = backreel;

namespace {

constexpr std::int64_t kTokens = 256;
constexpr std::int64_t kWidth = 32;
constexpr std::int64_t kIndexerWidth = 8;
constexpr std::int64_t kKept = 16;
constexpr double kMasked = -std::numeric_limits<double>::infinity();

br::Tensor scaled_scores(const br::Tensor& queries, const br::Tensor& keys) {
  return br::matmul(queries, keys.transpose(-1, -2)) / std::sqrt(queries.size(-1));
}

// `chosen` is [tokens, kKept]. Early tokens have fewer keys than that, and -1 pads their rows.
br::Tensor sparse_attention(const br::Tensor& q, const br::Tensor& k, const br::Tensor& v,
                            const br::Tensor& chosen) {
  const br::Tensor rows = br::relu(chosen);
  const br::Tensor scores = scaled_scores(q.unsqueeze(1), br::embedding(rows, k));
  const br::Tensor weights = br::softmax(br::where(chosen.unsqueeze(1) >= 0, scores, kMasked), -1);
  return br::matmul(weights, br::embedding(rows, v)).squeeze(1);
}

// The same by brute force: a key counts if it is visible and fewer than kKept visible keys outrank it.
br::Tensor masked_attention(const br::Tensor& q, const br::Tensor& k, const br::Tensor& v,
                            const br::Tensor& ranking, const br::Tensor& positions) {
  const br::Tensor visible = positions <= positions.unsqueeze(1);
  const br::Tensor outranked_by =
      br::sum((ranking.unsqueeze(1) > ranking.unsqueeze(2)) & visible.unsqueeze(1), 2);
  return br::matmul(
      br::softmax(br::where(visible & (outranked_by < kKept), scaled_scores(q, k), kMasked), -1), v);
}

}  // namespace

int main() {
  const br::Options on_device{.device = br::Device::best()};
  const br::Tensor q = br::randn({kTokens, kWidth}, on_device);
  const br::Tensor k = br::randn({kTokens, kWidth}, on_device);
  const br::Tensor v = br::randn({kTokens, kWidth}, on_device);

  const br::Tensor positions = br::arange(kTokens, on_device);
  const br::Tensor ranking = scaled_scores(q.slice(1, 0, kIndexerWidth), k.slice(1, 0, kIndexerWidth));
  const br::Tensor window_ends = (positions + 1).unsqueeze(0);
  const br::Tensor chosen =
      br::topk_selector(ranking.reshape({1, kTokens, kTokens, 1}), {}, window_ends, kKept);

  br::CheckReport report;
  report.add("attention", sparse_attention(q, k, v, chosen.reshape({kTokens, kKept})),
             masked_attention(q, k, v, ranking, positions));
  std::cout << kKept << " of up to " << kTokens << " keys against masked dense attention, on "
            << on_device.device << '\n'
            << report;
  return report.passed() ? 0 : 1;
}

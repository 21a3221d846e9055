// Trains an indexer to imitate a dense causal attention, and then attends only to the keys that it ranks
// highest.
#include <backreel/backreel.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <iostream>

namespace br = backreel;

namespace {

constexpr std::int64_t kTokens = 192;
constexpr std::int64_t kKept = 24;
constexpr std::int64_t kWidth = 32;  // Of a token, and of each of the attention's heads.
constexpr std::int64_t kIndexerWidth = 8;
constexpr std::int64_t kHeads = 4;
constexpr int kSteps = 150;

br::Tensor normal(const br::Shape& shape) { return br::randn(shape, {.device = br::Device::best()}); }
br::Tensor weight(std::int64_t out, double gain = 1) {
  return normal({out, kWidth}) * (gain / std::sqrt(kWidth));
}
br::Tensor positions() { return br::arange(kTokens, {.device = br::Device::best()}); }

// Each run of 16 tokens shares a topic. As in a trained model, the features' variances fall off.
br::Tensor draw_tokens(std::int64_t batch) {
  const br::Tensor x = normal({batch, kTokens / 16, 1, kWidth}) + normal({batch, kTokens / 16, 16, kWidth});
  return x.reshape({batch, kTokens, kWidth}) * 3.5 / br::sqrt(br::arange(1, kWidth + 1, x.options()));
}

br::Tensor as_heads(const br::Tensor& x, std::int64_t heads) {
  return x.reshape({x.size(0), kTokens, heads, -1});
}

// Of scores [..., queries, keys].
br::Tensor causal_log_softmax(const br::Tensor& scores) {
  return br::log_softmax(br::where(positions() <= positions().unsqueeze(1), scores, -1e4), -1);
}

// Frozen, with one key and value for all heads. Each query leans towards the keys of similar tokens.
struct Attention {
  br::Tensor wk = weight(kWidth), wv = weight(kWidth);
  br::Tensor wq = weight(kHeads * kWidth) + 0.2 * br::cat(br::Tensors(kHeads, wk));

  br::Tensor q(const br::Tensor& x) const { return as_heads(br::linear(x, wq), kHeads); }
  br::Tensor k(const br::Tensor& x) const { return as_heads(br::linear(x, wk), 1); }
  br::Tensor v(const br::Tensor& x) const { return as_heads(br::linear(x, wv), 1); }

  // [batch, queries, keys]: the probabilities, averaged over the heads.
  br::Tensor mass(const br::Tensor& x) const {
    const br::Tensor scores = br::matmul(q(x).transpose(1, 2), k(x).permute({0, 2, 3, 1}));
    return br::mean(br::exp(causal_log_softmax(scores / std::sqrt(kWidth))), 1);
  }
};

struct Indexer {
  br::Tensor wq = weight(kHeads * kIndexerWidth, 0.3).set_requires_grad();
  br::Tensor wk = weight(kIndexerWidth, 0.3).set_requires_grad();
  br::Tensor ww = weight(kHeads, 0.3).set_requires_grad();

  br::Tensor q(const br::Tensor& x) const { return as_heads(br::linear(x, wq), kHeads); }
  br::Tensor k(const br::Tensor& x) const { return br::linear(x, wk); }
  br::Tensor weights(const br::Tensor& x) const { return (1 + br::linear(x, ww)) / kIndexerWidth; }
};

void train(const Indexer& indexer, const Attention& attention) {
  br::AdamW optimizer({indexer.wq, indexer.wk, indexer.ww}, {.lr = 0.03});
  for (int step = 0; step < kSteps; ++step) {
    const br::Tensor x = draw_tokens(2);
    const br::Tensor target = attention.mass(x);
    const br::Tensor scores = br::indexer_scores(indexer.q(x), indexer.k(x), indexer.weights(x)).squeeze(3);
    const br::Tensor kl =
        br::mean(br::sum(target * (br::log(target + 1e-30) - causal_log_softmax(scores)), 2));
    if (step == 0 || step == kSteps - 1) {
      std::printf("step %3d: KL divergence %.2f\n", step + 1, kl.item<double>());
    }
    optimizer.zero_grad();
    kl.backward();
    optimizer.step();
  }
}

struct Quality {
  double mass, error;
};

// Leaves out the first queries, which keep all of their keys.
Quality report(const char* name, const br::Tensor& indices, const Attention& attention, const br::Tensor& x) {
  const auto late = [](const br::Tensor& by_query) { return by_query.slice(1, kKept); };
  const br::Tensor kept = br::gather(late(attention.mass(x)), 2, late(indices).squeeze(2));
  const br::Tensor sparse = br::sparse_attention(attention.q(x), attention.k(x), attention.v(x), indices);
  const br::Tensor dense = br::attention(attention.q(x), attention.k(x), attention.v(x), {.causal = true});
  const Quality quality{br::mean(br::sum(kept, 2)).item<double>(),
                        br::error_ratio(late(sparse), late(dense))};
  std::printf("%-18s %8.1f%% %8.1f%%\n", name, 100 * quality.mass, 100 * quality.error);
  return quality;
}

}  // namespace

int main() {
  br::manual_seed(0);
  const Attention attention;
  const Indexer indexer;
  const br::Tensor x = draw_tokens(8);  // Held out.
  const br::Tensor ends = (positions() + 1).expand({x.size(0), kTokens});
  const auto select = [&] {
    return br::indexer_topk(indexer.q(x), indexer.k(x), indexer.weights(x), {}, ends, kKept);
  };
  const br::Tensor untrained = select();
  train(indexer, attention);

  std::cout << '\n' << kKept << " of up to " << kTokens << " keys   mass kept     error\n";
  const br::Tensor mass = attention.mass(x).unsqueeze(3);
  const Quality before = report("untrained indexer", untrained, attention, x);
  const Quality window =
      report("sliding window", br::topk_selector(mass, ends - kKept, ends, kKept), attention, x);
  const Quality after = report("trained indexer", select(), attention, x);
  const Quality best = report("best possible", br::topk_selector(mass, {}, ends, kKept), attention, x);

  const auto beats = [&](const Quality& other) {
    return after.mass > (other.mass + best.mass) / 2 && after.error < other.error;
  };
  if (beats(before) && beats(window)) return 0;
  std::cerr << "the trained indexer is not halfway from the untrained one and the window to the best\n";
  return 1;
}

#include <backreel/reference.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

using Values = std::vector<double>;

constexpr double kMasked = -std::numeric_limits<double>::infinity();

double log_score(double logit, RouterScores scores) {
  if (scores == RouterScores::softmax) return logit;
  return logit < 0 ? logit - std::log1p(std::exp(logit)) : -std::log1p(std::exp(-logit));
}

double log_score_slope(double logit, RouterScores scores) {
  return scores == RouterScores::softmax ? 1 : 1 / (1 + std::exp(logit));
}

// One token's scores. Those of the experts that `divided_among` marks are divided by their sum, and the
// others are 0. If it is empty, nothing is divided.
struct Scores {
  Scores(const double* logits, int64_t count, RouterScores kind, const std::vector<bool>& divided_among)
      : logits(logits), kind(kind), is_divided(!divided_among.empty()), values(count, kMasked) {
    double largest = kMasked;
    for (int64_t e = 0; e < count; ++e) {
      if (!is_divided || divided_among[e]) values[e] = log_score(logits[e], kind);
      largest = std::max(largest, values[e]);
    }
    double total = 0;
    for (double& value : values) {
      value = std::exp(is_divided && largest != kMasked ? value - largest : value);
      total += value;
    }
    for (double& value : values) value /= is_divided && total != 0 ? total : 1;
  }

  double dot(const Values& factors) const {
    double total = 0;
    for (size_t e = 0; e < values.size(); ++e) total += values[e] * factors[e];
    return total;
  }

  // Of dot(factors).
  void write_gradient(const Values& factors, double* dlogits) const {
    const double mean = is_divided ? dot(factors) : 0;
    for (size_t e = 0; e < values.size(); ++e) {
      dlogits[e] = values[e] * (factors[e] - mean) * log_score_slope(logits[e], kind);
    }
  }

  const double* logits;
  RouterScores kind;
  bool is_divided;
  Values values;
};

// The logits on the host, with the experts that were chosen.
struct Tokens {
  Tokens(const Checks& check, const Tensor& given, const Tensor& chosen, int64_t lowest_expert)
      : logits(given) {
    check.rank("logits", given, 2, "[tokens, experts]");
    check.rank("experts", chosen, 2, "[tokens, choices]");
    count = given.size(0), width = given.size(1), choices = chosen.size(1);
    experts = integers(check, "experts", chosen, {count, choices});
    for (const int64_t expert : experts) {
      check.that(expert >= lowest_expert && expert < width, "experts must be from ", lowest_expert, " to ",
                 width - 1, ", but one is ", expert);
    }
  }

  int64_t expert(int64_t token, int64_t choice) const { return experts[(token * choices) + choice]; }

  Scores probabilities(int64_t token, RouterScores kind) const {
    return {logits.matrix().row(token).data(), width, kind, std::vector<bool>(width, true)};
  }

  Scores weights(int64_t token, const RouteOptions& options) const {
    std::vector<bool> among;
    if (options.normalize) {
      among.resize(width);
      for (int64_t choice = 0; choice < choices; ++choice) among[expert(token, choice)] = true;
    } else if (options.scores == RouterScores::softmax) {
      among.resize(width, true);
    }
    return {logits.matrix().row(token).data(), width, options.scores, among};
  }

  HostMatrix logits;
  int64_t count = 0, width = 0, choices = 0;
  std::vector<int64_t> experts;
};

// The loss is the sum, over the counted tokens, of their probabilities times the factors.
struct Load {
  explicit Load(const Tokens& tokens) : factors(tokens.width) {
    double slots = 0;
    for (int64_t token = 0; token < tokens.count; ++token) {
      const double slots_before = slots;
      for (int64_t choice = 0; choice < tokens.choices; ++choice) {
        if (const int64_t expert = tokens.expert(token, choice); expert >= 0) ++factors[expert], ++slots;
      }
      if (slots > slots_before) counted.push_back(token);
    }
    for (double& factor : factors) {
      factor *= static_cast<double>(tokens.width) / slots / static_cast<double>(counted.size());
    }
  }

  Values factors;
  std::vector<int64_t> counted;
};

Tensor biased_scores(const Checks& check, const Tensor& logits, const RouteOptions& options) {
  check.that(options.bias.shape() == Shape{logits.size(1)}, "the bias must be [experts], but is ",
             about(options.bias));
  const Tokens tokens(check, logits, zeros({logits.size(0), 0}, {.dtype = i64}), 0);
  const Values bias = options.bias.to_vector<double>();
  const HostMatrix out = HostMatrix::zeros(logits.shape());
  for (int64_t token = 0; token < tokens.count; ++token) {
    const Scores scores = tokens.weights(token, {.scores = options.scores, .normalize = false});
    for (int64_t e = 0; e < tokens.width; ++e) {
      out.matrix()(token, e) = scores.logits[e] == kMasked ? kMasked : scores.values[e] + bias[e];
    }
  }
  return out.tensor();
}

}  // namespace

Route route(const Tensor& logits, int64_t choices, const RouteOptions& options) {
  constexpr Checks check("reference::route");
  check.rank("logits", logits, 2, "[tokens, experts]");
  const Tensor experts =
      reference::topk(options.bias.defined() ? biased_scores(check, logits, options) : logits, choices)
          .indices;
  const Tokens tokens(check, logits, experts, 0);
  const HostMatrix weights = HostMatrix::zeros(experts.shape());
  for (int64_t token = 0; token < tokens.count; ++token) {
    const Scores scores = tokens.weights(token, options);
    for (int64_t choice = 0; choice < choices; ++choice) {
      weights.matrix()(token, choice) = options.scale * scores.values[tokens.expert(token, choice)];
    }
  }
  return {.experts = experts, .weights = weights.tensor()};
}

Tensor route_backward(const Tensor& dweights, const Tensor& logits, const Tensor& experts,
                      const RouteOptions& options) {
  constexpr Checks check("reference::route_backward");
  const Tokens tokens(check, logits, experts, 0);
  check.that(dweights.defined() && dweights.shape() == experts.shape(), "dweights must be ", experts.shape(),
             ", but is ", about(dweights));
  const HostMatrix grads(dweights);
  const HostMatrix dlogits = HostMatrix::zeros(logits.shape());
  for (int64_t token = 0; token < tokens.count; ++token) {
    Values factors(tokens.width);
    for (int64_t choice = 0; choice < tokens.choices; ++choice) {
      factors[tokens.expert(token, choice)] += options.scale * grads.matrix()(token, choice);
    }
    tokens.weights(token, options).write_gradient(factors, dlogits.matrix().row(token).data());
  }
  return dlogits.tensor();
}

Tensor load_balancing_loss(const Tensor& logits, const Tensor& experts, RouterScores scores) {
  const Tokens tokens(Checks("reference::load_balancing_loss"), logits, experts, -1);
  const Load load(tokens);
  double loss = 0;
  for (const int64_t token : load.counted) loss += tokens.probabilities(token, scores).dot(load.factors);
  return full({}, loss, {.dtype = f64});
}

Tensor load_balancing_loss_backward(const Tensor& dloss, const Tensor& logits, const Tensor& experts,
                                    RouterScores scores) {
  constexpr Checks check("reference::load_balancing_loss_backward");
  check.rank("dloss", dloss, 0, "a scalar");
  const Tokens tokens(check, logits, experts, -1);
  const Load load(tokens);
  const HostMatrix dlogits = HostMatrix::zeros(logits.shape());
  for (const int64_t token : load.counted) {
    tokens.probabilities(token, scores).write_gradient(load.factors, dlogits.matrix().row(token).data());
  }
  dlogits.matrix() *= dloss.item<double>();
  return dlogits.tensor();
}

}  // namespace backreel::reference

#include <algorithm>
#include <vector>

#include "ops/common/cpu/rows.h"
#include "ops/token_shift/token_mix_params.h"

// A task takes a run of tokens, and has sums of its own, so that their order does not depend on the threads.
namespace backreel::detail {
namespace {

template <class T>
class Walker {
 public:
  Walker(const TokenMixesGradientParams& params, const Wide<T>* mu, double* sums)
      : params_(params), rows_{params.width, sums}, mu_(mu), sent_(params.width), dx_(params.width) {}

  void walk(Range run) {
    const Sequences& sequences = params_.sequences;
    if (run.end < sequences.range(sequences.sequence_of(run.end - 1)).end) send(run.end);
    for (int64_t token = run.end - 1; token >= run.begin; --token) {
      const int64_t sequence = sequences.sequence_of(token);
      const bool is_first = token <= sequences.range(sequence).begin;
      dx_.swap(sent_);
      send(token);
      if (params_.grad_x != nullptr) {
        rows_.store(params_.grad_x, token,
                    [dx = dx_.data(), sent = sent_.data()](int64_t i) { return dx[i] - sent[i]; });
      }
      if (rows_.column_sums != nullptr) {
        add_to_mu(token,
                  rows_.load_or_zeros(is_first ? params_.cache : params_.x, is_first ? sequence : token - 1));
      }
      if (!is_first) continue;
      if (params_.grad_cache != nullptr) {
        rows_.store(params_.grad_cache, sequence, [sent = sent_.data()](int64_t i) { return sent[i]; });
      }
      std::ranges::fill(sent_, 0);
    }
  }

 private:
  // Sets sent_, and adds each dy to dx_.
  void send(int64_t token) {
    std::ranges::fill(sent_, 0);
    Wide<T>* sent = sent_.data();
    Wide<T>* dx = dx_.data();
    for (int m = 0; m < params_.mixes; ++m) {
      if (params_.grad_outputs[m] == nullptr) continue;
      const auto dy = rows_.load(params_.grad_outputs[m], token);
      const Wide<T>* mu = mu_ + (m * rows_.width);
      BACKREEL_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < rows_.width; ++i) {
        dx[i] += dy[i];
        sent[i] += unless_zero(dy[i], mu[i] * dy[i]);
      }
    }
  }

  void add_to_mu(int64_t token, cpu::rows::RowOrZeros<T> previous) const {
    const auto own = rows_.load(params_.x, token);
    for (int m = 0; m < params_.mixes; ++m) {
      if (params_.grad_outputs[m] == nullptr) continue;
      const auto dy = rows_.load(params_.grad_outputs[m], token);
      rows_.add_to_columns([=](int64_t i) { return unless_zero(dy[i], dy[i] * (previous[i] - own[i])); }, m);
    }
  }

  const TokenMixesGradientParams& params_;
  cpu::rows::SingleThread<T> rows_;
  const Wide<T>* mu_;
  std::vector<Wide<T>> sent_, dx_;
};

}  // namespace

void TokenMixesGradientParams::run(Cpu cpu) const {
  constexpr int64_t kMaxRuns = 32;
  const int64_t columns = mixes * width;
  const int64_t run_length = std::max(cpu::grain_for(columns), divide_up(sequences.tokens, kMaxRuns));
  const int64_t runs = divide_up(sequences.tokens, run_length);
  std::vector<double> partial_sums(grad_mu.out != nullptr ? runs * columns : 0);
  visit_float(dtype, [&]<class T>() {
    std::vector<Wide<T>> wide_mu(columns);
    for (int64_t i = 0; i < columns; ++i) wide_mu[i] = mu_at<T>(0, i);
    cpu::parallel_for(sequences.tokens, run_length, [&](int64_t begin, int64_t end) {
      double* sums = partial_sums.empty() ? nullptr : &partial_sums[begin / run_length * columns];
      Walker<T> walker(*this, wide_mu.data(), sums);
      cpu::vectorised<cpu::kIsF32<T>>([&walker, begin, end] { walker.walk({begin, end}); });
    });
  });
  if (grad_mu.out != nullptr) reduce_runs(cpu, f64, partial_sums.data(), runs);
}

template void RowParams<TokenMix<1>>::run(Cpu) const;
template void RowParams<TokenMix<kMaxMixes>>::run(Cpu) const;
template void RowParams<TokenMixGradient>::run(Cpu) const;

}  // namespace backreel::detail

#include "cuda/primitives/rows.cuh"
#include "ops/token_shift/token_mix_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread takes `Count` columns of one run of tokens. Its mu and its sums for every mix stay in registers.
template <class T, int Count>
class Walker {
 public:
  using Vector = Pack<Wide<T>, Count>;

  __device__ Walker(const TokenMixesGradientParams& params, int64_t column)
      : params_(params), column_(column) {
#pragma unroll
    for (int m = 0; m < kMaxMixes; ++m) {
#pragma unroll
      for (int i = 0; i < Count; ++i) mu_[m][i] = m < params.mixes ? params.mu_at<T>(m, column + i) : 0;
    }
  }

  // A run that ends inside a sequence starts one token later, only for what that token sends.
  __device__ void walk(Range run) {
    const Sequences& sequences = params_.sequences;
    int64_t sequence = sequences.sequence_of(run.end - 1);
    Range range = sequences.range(sequence);
    Vector received{};
#pragma unroll 1
    for (int64_t token = run.end < range.end ? run.end : run.end - 1; token >= run.begin; --token) {
      if (token < range.begin) {
        sequence = sequences.sequence_of(token);
        range = sequences.range(sequence);
      }
      const bool is_first = token <= range.begin;
      const bool is_own = token < run.end;
      const int64_t at = offset(token);
      const int64_t before = is_first ? offset(sequence) : at - params_.width;
      Pack<T, Count> raw_dy[kMaxMixes];
#pragma unroll
      for (int m = 0; m < kMaxMixes; ++m) raw_dy[m] = load(params_.grad_outputs[m], at);
      const auto raw_own = load(params_.x, at);
      const auto raw_previous = load(is_first ? params_.cache : params_.x, before);
      if (token - kPrefetchDistance >= run.begin) prefetch(at - (kPrefetchDistance * params_.width));

      const Vector own = widened(raw_own);
      const Vector previous = widened(raw_previous);
      Vector dx = received;
      Vector sent{};
#pragma unroll
      for (int m = 0; m < kMaxMixes; ++m) {
        const Vector dy = widened(raw_dy[m]);
#pragma unroll
        for (int i = 0; i < Count; ++i) {
          dx[i] += dy[i];
          if (dy[i] != 0) sent[i] = fma(mu_[m][i], dy[i], sent[i]);
          if (dy[i] != 0 && is_own) sums_[m][i] = fma(previous[i] - own[i], dy[i], sums_[m][i]);
        }
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) dx[i] -= sent[i];
      if (is_own) store(params_.grad_x, at, dx);
      if (is_first) store(params_.grad_cache, before, sent);
      received = is_first ? Vector{} : sent;
    }
  }

  // To [mixes, width].
  __device__ void store_sums(Wide<T>* sums) const {
#pragma unroll
    for (int m = 0; m < kMaxMixes; ++m) {
      if (m < params_.mixes) *reinterpret_cast<Vector*>(sums + offset(m)) = sums_[m];
    }
  }

 private:
  // One token's loads alone are too few bytes in flight.
  static constexpr int kPrefetchDistance = 2;

  __device__ int64_t offset(int64_t row) const { return (row * params_.width) + column_; }

  __device__ Pack<T, Count> load(const void* matrix, int64_t at) const {
    using Bits = std::conditional_t<sizeof(T) == 2 && Count == 4, uint2, Pack<T, Count>>;
    Bits bits{};
    if (matrix != nullptr) bits = *reinterpret_cast<const Bits*>(static_cast<const T*>(matrix) + at);
    return bits_as<Pack<T, Count>>(bits);
  }

  __device__ void store(void* matrix, int64_t at, const Vector& values) const {
    if (matrix != nullptr) store_rounded(static_cast<T*>(matrix) + at, values);
  }

  __device__ void prefetch(int64_t at) const {
    const auto row_of = [&](const void* matrix) {
      if (matrix != nullptr) ptx::prefetch_l2(static_cast<const T*>(matrix) + at);
    };
#pragma unroll
    for (int m = 0; m < kMaxMixes; ++m) row_of(params_.grad_outputs[m]);
    row_of(params_.x);
  }

  const TokenMixesGradientParams& params_;
  int64_t column_;
  Vector mu_[kMaxMixes];
  Vector sums_[kMaxMixes] = {};
};

template <class T, int Count>
__global__ void __launch_bounds__(kBlockThreads, 2)
    differentiate_mixes(const __grid_constant__ TokenMixesGradientParams params, int64_t run_length,
                        Wide<T>* partial_sums) {
  pdl_sync();
  const int64_t vectors = params.width / Count;
  const int64_t run = thread_index() / vectors;
  const int64_t begin = run * run_length;
  if (begin >= params.sequences.tokens) return;
  Walker<T, Count> walker(params, thread_index() % vectors * Count);
  walker.walk({begin, std::min(begin + run_length, params.sequences.tokens)});
  if (partial_sums != nullptr) walker.store_sums(partial_sums + (run * params.mixes * params.width));
}

template <class T, int Count>
void launch_walkers(Gpu device, const TokenMixesGradientParams& params) {
  // Each run writes partial sums, so there are only enough to fill a large GPU.
  constexpr int64_t kThreads = 1 << 16;
  constexpr int64_t kMinRunLength = 4;
  const int64_t vectors = params.width / Count;
  const int64_t run_length =
      std::max(divide_up(params.sequences.tokens, std::max<int64_t>(kThreads / vectors, 1)), kMinRunLength);
  const int64_t runs = divide_up(params.sequences.tokens, run_length);
  const bool sums = params.grad_mu.out != nullptr;
  const Scratch<Wide<T>> partial_sums(device, sums ? runs * params.mixes * params.width : 0);
  launch_grid(device, {.blocks = divide_up(runs * vectors, kBlockThreads), .pdl = true},
              differentiate_mixes<T, Count>, params, run_length, sums ? partial_sums.data() : nullptr);
  if (sums) params.reduce_runs(device, dtype_of<Wide<T>>(), partial_sums.data(), runs);
}

}  // namespace

void TokenMixesGradientParams::run(Gpu device) const {
  visit_float(dtype, [&]<class T>() {
    constexpr int kCount = sizeof(T) < 8 ? 4 : 1;
    width % kCount == 0 ? launch_walkers<T, kCount>(device, *this) : launch_walkers<T, 1>(device, *this);
  });
}

template void RowParams<TokenMix<1>>::run(Gpu) const;
template void RowParams<TokenMix<kMaxMixes>>::run(Gpu) const;
template void RowParams<TokenMixGradient>::run(Gpu) const;

}  // namespace backreel::detail

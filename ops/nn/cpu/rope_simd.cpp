#include <algorithm>
#include <utility>
#include <vector>

#include "core/cpu/simd/vectors.h"
#include "core/kernels/visit_dtype.h"
#include "ops/nn/cpu/rope.h"

// A token's rotations are worked out once, into a table that serves each of its heads.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// Interleaved pairs get an entry for each feature, with the sine's sign folded in.
template <bool Interleaved, class Real>
[[gnu::flatten]] void fill_table(double position, const double* frequencies, int64_t pairs,
                                 Real* __restrict cosines, Real* __restrict sines) {
  for (int64_t i = 0; i < pairs; ++i) {
    const auto [cosine, sine] = RopeParams::rotation<Real>(position * frequencies[i]);
    if constexpr (Interleaved) {
      cosines[2 * i] = cosines[(2 * i) + 1] = cosine;
      sines[2 * i] = -sine;
      sines[(2 * i) + 1] = sine;
    } else {
      cosines[i] = cosine;
      sines[i] = sine;
    }
  }
}

template <bool Interleaved, class T>
void rotate_head(const T* in, T* out, int64_t pairs, const Wide<T>* cosines, const Wide<T>* sines) {
  constexpr int kStep = kLanes<Wide<T>>;
  const int64_t entries = Interleaved ? 2 * pairs : pairs;
  for (int64_t i = 0; i < entries; i += kStep) {
    const int64_t count = entries - i;
    const auto cosine = load(cosines + i);
    const auto sine = load(sines + i);
    const auto a = load_wide(in + i, count);
    if constexpr (Interleaved) {
      const auto partners = butterfly<1>(a, std::make_integer_sequence<int, kStep>());
      store_narrowed(out + i, (a * cosine) + (partners * sine), count);
    } else {
      const auto b = load_wide(in + pairs + i, count);
      store_narrowed(out + i, (a * cosine) - (b * sine), count);
      store_narrowed(out + pairs + i, (b * cosine) + (a * sine), count);
    }
  }
}

template <bool Interleaved, class T>
void rotate(const RopeParams params, const double* frequencies, Range tokens) {
  const int64_t rotated = 2 * params.pairs;
  std::vector<Wide<T>> table(2 * (rotated + kLanes<Wide<T>>));  // With room to load whole vectors.
  Wide<T>* cosines = table.data();
  Wide<T>* sines = cosines + (table.size() / 2);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const int64_t row = token / params.length;
    const int64_t step = token % params.length;
    fill_table<Interleaved>(params.position(row, step), frequencies, params.pairs, cosines, sines);
    for (int64_t head = 0; head < params.heads; ++head) {
      const T* in = params.x.at<T>(row, step, head);
      T* out = params.out.at<T>(row, step, head);
      rotate_head<Interleaved>(in, out, params.pairs, cosines, sines);
      std::copy(in + rotated, in + params.width, out + rotated);
    }
  }
}

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void rotate_tokens(ThisLevel /*level*/, const RopeParams& params, const double* frequencies, Range tokens) {
  visit_float(params.dtype, [&]<class T>() {
    params.interleaved ? BACKREEL_LEVEL::rotate<true, T>(params, frequencies, tokens)
                       : BACKREEL_LEVEL::rotate<false, T>(params, frequencies, tokens);
  });
}

}  // namespace backreel::detail::cpu

#include <algorithm>
#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/range.h"
#include "ops/nn/rope_params.h"

// A task takes a run of tokens. It works out a token's rotations once, and applies them to each head.
namespace backreel::detail {
namespace {

// Pair i is the features i * Step and i * Step + distance.
template <int Step, class T>
void rotate_head(const T* in, T* out, int64_t pairs, const Wide<T>* cosines, const Wide<T>* sines) {
  const int64_t distance = Step == 2 ? 1 : pairs;
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < pairs; ++i) {
    const Rotation<Wide<T>> rotation{cosines[i], sines[i]};
    const Wide<T> a = widen(in[i * Step]);
    const Wide<T> b = widen(in[(i * Step) + distance]);
    out[i * Step] = convert<T>(rotation.first(a, b));
    out[(i * Step) + distance] = convert<T>(rotation.second(a, b));
  }
}

template <class T>
void rotate_tokens(const RopeParams& params, const double* frequencies, Range tokens) {
  std::vector<Wide<T>> rotations(2 * params.pairs);
  Wide<T>* cosines = rotations.data();
  Wide<T>* sines = cosines + params.pairs;
  cpu::vectorised<!std::is_same_v<T, double>>([=] {
    const int64_t pairs = params.pairs;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t row = token / params.length;
      const int64_t step = token % params.length;
      const double position = params.position(row, step);
      BACKREEL_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < pairs; ++i) {
        const auto rotation = RopeParams::rotation<Wide<T>>(position * frequencies[i]);
        cosines[i] = rotation.cosine;
        sines[i] = rotation.sine;
      }
      for (int64_t head = 0; head < params.heads; ++head) {
        const T* in = params.input<T>(row, step, head);
        T* out = params.output<T>(token, head);
        params.interleaved ? rotate_head<2>(in, out, pairs, cosines, sines)
                           : rotate_head<1>(in, out, pairs, cosines, sines);
        std::copy(in + (2 * pairs), in + params.width, out + (2 * pairs));
      }
    }
  });
}

}  // namespace

void RopeParams::run(Cpu /*cpu*/) const {
  visit_float(dtype, [&]<class T>() {
    std::vector<double> table(pairs);
    for (int64_t i = 0; i < pairs; ++i) table[i] = frequency<Wide<T>>(i);
    cpu::parallel_for(tokens(), cpu::grain_for(heads * width), [&](int64_t begin, int64_t end) {
      rotate_tokens<T>(*this, table.data(), {begin, end});
    });
  });
}

}  // namespace backreel::detail

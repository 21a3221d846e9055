#pragma once

#include <cmath>
#include <numbers>

#include "core/kernels/convert.h"
#include "core/kernels/philox.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail {

// Each random tensor takes the next draw, the high half of Philox's counter. The low half indexes its blocks.
struct GeneratorState {
  uint64_t seed = 0;
  uint64_t draw = 0;
};

// What one random tensor takes from the generator.
struct Draw {
  GeneratorState state;
  // In a captured graph: the replay's first draw, in the device's memory, from which `state` counts.
  const GeneratorState* base = nullptr;

  BACKREEL_HOST_DEVICE GeneratorState resolved() const {
    return base == nullptr ? state : GeneratorState{base->seed, base->draw + state.draw};
  }
};

// Each index of the launch fills one block of the dense output.
struct RandomFill {
  static constexpr int64_t kBlockSize = 4;
  template <class T>
  using Block = std::array<T, kBlockSize>;

  DType dtype;
  void* out;
  int64_t elements;
  Draw draw;

  // The upper halves are the same whether or not the lower are drawn, so all float types see one stream.
  template <bool WithLowerHalves>
  BACKREEL_HOST_DEVICE Block<uint64_t> random_words(int64_t block) const {
    const GeneratorState state = draw.resolved();
    const uint64_t counter = 2 * static_cast<uint64_t>(block);
    const PhiloxBlock upper = philox(state.seed, counter, state.draw);
    const PhiloxBlock lower = WithLowerHalves ? philox(state.seed, counter + 1, state.draw) : PhiloxBlock{};
    Block<uint64_t> words{};
    for (size_t i = 0; i < kBlockSize; ++i) words[i] = (uint64_t{upper[i]} << 32U) | lower[i];
    return words;
  }

  template <class T, class Value>
  BACKREEL_HOST_DEVICE void store(int64_t block, const Block<Value>& values) const {
    for (int64_t i = 0; i < kBlockSize; ++i) {
      const int64_t position = (block * kBlockSize) + i;
      if (position < elements) static_cast<T*>(out)[position] = convert<T>(values[i]);
    }
  }
};

// A multiple of T's precision in [0, 1), so that storing it as a T cannot round it up to 1.
template <class T>
BACKREEL_HOST_DEVICE Wide<T> unit_fraction(uint64_t word) {
  constexpr unsigned kDigits = [] {
    if constexpr (NarrowFloat<T>) {
      return FormatOf<T>::kMantissaBits + 1;
    } else {
      return std::numeric_limits<T>::digits;
    }
  }();
  return static_cast<Wide<T>>(static_cast<int64_t>(word >> (64 - kDigits))) / (int64_t{1} << kDigits);
}

struct Uniform : RandomFill {
  template <class T>
  struct Function : RandomFill {
    BACKREEL_HOST_DEVICE void operator()(int64_t block) const {
      const Block<uint64_t> words = random_words<std::is_same_v<T, double>>(block);
      Block<Wide<T>> values{};
      const Wide<T> last_below_one = unit_fraction<T>(~uint64_t{0});
      for (size_t i = 0; i < kBlockSize; ++i) {
        values[i] = std::min(unit_fraction<Wide<T>>(words[i]), last_below_one);
      }
      store<T>(block, values);
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

struct Normal : RandomFill {
  template <class T>
  struct Function : RandomFill {
    // The Box-Muller transform.
    BACKREEL_HOST_DEVICE void operator()(int64_t block) const {
      using W = Wide<T>;
      const Block<uint64_t> words = random_words<std::is_same_v<T, double>>(block);
      Block<W> values{};
      for (size_t i = 0; i < kBlockSize; i += 2) {
        const W radius = std::sqrt(-2 * std::log(1 - unit_fraction<W>(words[i])));
        const W angle = 2 * std::numbers::pi_v<W> * unit_fraction<W>(words[i + 1]);
        values[i] = radius * std::cos(angle);
        values[i + 1] = radius * std::sin(angle);
      }
      store<T>(block, values);
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

// Integers in [low, low + span). The modulo favours some by at most span / 2^64.
struct UniformIntegers : RandomFill {
  uint64_t low, span;

  template <class T>
  struct Function;
  void visit(const auto& body) const {
    visit_number(dtype, [&]<class T>() { body(Function<T>{*this}); });
  }
};

template <class T>
struct UniformIntegers::Function : UniformIntegers {
  BACKREEL_HOST_DEVICE void operator()(int64_t block) const {
    const Block<uint64_t> words = random_words<true>(block);
    Block<int64_t> values{};
    for (size_t i = 0; i < kBlockSize; ++i) values[i] = static_cast<int64_t>(low + (words[i] % span));
    store<T>(block, values);
  }
};

}  // namespace backreel::detail

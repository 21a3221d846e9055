#pragma once

#include <bit>
#include <limits>

#include "core/cpu/simd/vectors.h"

// Keys, which are signed integers that are higher for better scores, and vector operations on them.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class T>
using KeyOf = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// Below every score's key. There is room above them all too.
template <class Key>
constexpr Key kNoKey = std::numeric_limits<Key>::min();

// In the order of rank_key(). `flip` is 0 to find the largest and -1 for the smallest.
template <class W>
Vector<KeyOf<W>> keys_of(Vector<W> scores, KeyOf<W> flip) {
  using Key = KeyOf<W>;
  constexpr Key kNanKey = std::bit_cast<Key>(std::numeric_limits<W>::infinity()) + 1;
  const auto bits = Vector<Key>(scores);
  const Vector<Key> magnitude = lesser(bits & std::numeric_limits<Key>::max(), broadcast(kNanKey));
  // Negative and not NaN. A comparison of floats would miss subnormals where the program has turned them off.
  const Vector<Key> negates = bits < (kNoKey<Key> | kNanKey);
  return ((magnitude ^ negates) - negates) ^ flip;
}

// A lane mask for a vector of keys.
template <class Key>
class Lanes {
 public:
  static Lanes at_least(Vector<Key> keys, Vector<Key> threshold) {
    if constexpr (kWords == 1) {
      return Lanes(lanes_at_least(keys, threshold));
    } else {
      return Lanes(lanes_at_least(Ints(keys < threshold), Ints{}));
    }
  }

  int64_t count() const { return __builtin_popcount(words_) / kWords; }

  // Writes a whole vector, which starts with these lanes of `values`.
  void compress_store(Vector<Key> values, Key* to) const { store(to, compress(Ints(values), words_)); }

 private:
  static constexpr int kWords = sizeof(Key) / 4;

  explicit Lanes(uint32_t words) : words_(words) {}

  uint32_t words_;  // A bit for each 32 bits of the vector.
};

// Pads an array's last vector, so that loops need no tail case.
template <class Key>
void pad(Key* keys, int64_t count) {
  store(keys + count, broadcast(kNoKey<Key>));
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

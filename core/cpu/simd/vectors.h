#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/kernels/convert.h"

#ifdef BACKREEL_FOR_AVX512
#include "core/cpu/simd/avx512.h"
#elif defined(BACKREEL_FOR_AVX2)
#include "core/cpu/simd/avx2.h"
#else
#include "core/cpu/simd/portable.h"
#endif

// Loads, stores and shuffles that read the same at every level.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class T, int Lanes = kLanes<T>>
Vector<T, Lanes> load(const T* from) {
  Vector<T, Lanes> values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class V>
void store(void* to, V values) {
  std::memcpy(to, &values, sizeof values);
}

template <class T>
Vector<T> broadcast(T value) {
  return value - Vector<T>{};  // An addition would turn -0 into +0, so it could not be optimized away.
}

template <class T>
Vector<T> lane_numbers() {
  Vector<T> numbers{};
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class V>
V lesser(V a, V b) {
  return a < b ? a : b;
}

template <class V>
V greater(V a, V b) {
  return a > b ? a : b;
}

template <class V>
constexpr int kLanesIn = sizeof(V) / sizeof(V{}[0]);

// Each lane takes the value of the one whose index differs in this bit.
template <int Bit, class V, int... Lane>
V butterfly(V values, std::integer_sequence<int, Lane...> /*lanes*/) {
  return BACKREEL_SHUFFLE(values, values, (Lane ^ Bit)...);
}

template <class V, V (*Combine)(V, V), int Bit = kLanesIn<V> / 2>
auto fold_lanes(V values) {
  if constexpr (Bit == 0) {
    return values[0];
  } else {
    const V others = butterfly<Bit>(values, std::make_integer_sequence<int, kLanesIn<V>>());
    return fold_lanes<V, Combine, Bit / 2>(Combine(values, others));
  }
}

template <class V>
V added(V a, V b) {
  return a + b;
}

// clang-format off
template <class V> auto min_lane(V values) { return fold_lanes<V, lesser<V>>(values); }
template <class V> auto sum_of_lanes(V values) { return fold_lanes<V, added<V>>(values); }
// clang-format on

// Like widen(), for a vector's worth of floats of any width.
template <class T>
Vector<Wide<T>> load_wide(const T* from) {
  if constexpr (NarrowFloat<T>) {
    NarrowBits bits;
    std::memcpy(&bits, from, sizeof bits);
    return std::is_same_v<T, Half> ? decode_halves(bits) : Floats(zero_extend(bits) << 16);
  } else {
    return load(from);
  }
}

template <NarrowFloat T>
[[gnu::noinline]] Floats load_wide_padded(const T* from, int64_t count) {
  std::array<T, kLanes<float>> padded{};
  std::copy_n(from, count, padded.begin());
  return load_wide(padded.data());
}

// For the end of a row: lanes from `count` on are 0, and their memory is not read.
template <class T>
Vector<Wide<T>> load_wide(const T* from, int64_t count) {
  if (count >= kLanes<Wide<T>>) return load_wide(from);
  if constexpr (NarrowFloat<T>) {
    return load_wide_padded(from, count);
  } else {
    return Vector<T>(load_first(from, count * sizeof(T) / 4));
  }
}

// The elements that convert<T>() gives, bit for bit.
template <class T>
auto narrowed(Vector<Wide<T>> values) {
  if constexpr (NarrowFloat<T>) {
    const auto bits = Words(values);
    const auto is_nan = values != values;  // NOLINT(misc-redundant-expression)
    if constexpr (std::is_same_v<T, Half>) {
      return encode_halves(Floats(is_nan ? bits | 0x7fffffffU : bits));
    } else {
      return shorten((is_nan ? bits | 0x7fffffffU : bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
    }
  } else {
    return values;
  }
}

template <class V, int... Lane>
Words joined(V low, V high, std::integer_sequence<int, Lane...> /*lanes*/) {
  return Words(BACKREEL_SHUFFLE(low, high, Lane...));
}

// Concatenates two half-width vectors.
template <class V>
Words joined(V low, V high) {
  return joined(low, high, std::make_integer_sequence<int, 2 * kLanesIn<V>>());
}

// Stores the first `count` lanes, or all.
template <class T>
void store_narrowed(T* to, Vector<Wide<T>> values, int64_t count) {
  const auto elements = narrowed<T>(values);
  if (count >= kLanes<Wide<T>>) return store(to, elements);
  if constexpr (NarrowFloat<T>) {
    const auto spilled = elements;
    std::memcpy(static_cast<void*>(to), &spilled, count * sizeof(T));
  } else {
    store_first(to, Words(elements), count * sizeof(T) / 4);
  }
}

template <class T>
using Square = std::array<Vector<T>, kLanes<T>>;

// Shuffles are cheapest within blocks of 16 bytes, or between whole ones.
constexpr int kBlockBytes = 16;

template <class T>
constexpr int kBlockLanes = kBlockBytes / sizeof(T);

namespace transposition {

// Within each block, interleaves the first (or second) halves of a and b.
template <int Block, int Half, class V, int... Lane>
V interleave(V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return BACKREEL_SHUFFLE(a, b,
                          ((Lane % 2 * int{sizeof...(Lane)}) + (Lane / Block * Block) + (Half * Block / 2) +
                           (Lane % Block / 2))...);
}

// The even (or odd) blocks of a, then those of b.
template <int Block, int Parity, class V, int... Lane>
V alternate_blocks(V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return BACKREEL_SHUFFLE(a, b, ((((2 * (Lane / Block)) + Parity) * Block) + (Lane % Block))...);
}

// Eight bytes from each of the places that load_blocks() reads.
template <int... Block>
NarrowBits load_half_blocks(const char* const* from, int64_t step, int64_t offset,
                            std::integer_sequence<int, Block...> /*blocks*/) {
  std::array<double, sizeof...(Block)> halves;  // Integers would take an instruction more to insert.
  (std::memcpy(&halves[Block], from[Block * step] + offset, sizeof(double)), ...);
  return NarrowBits(Vector<double, sizeof...(Block)>{halves[Block]...});
}

}  // namespace transposition

// load_blocks(), widened: the first four of each block's eight elements, and then the others.
template <NarrowFloat T>
[[gnu::always_inline]] inline std::array<Floats, 2> load_wide_blocks(const char* const* from, int64_t step,
                                                                     int64_t offset) {
  using namespace transposition;
  if constexpr (std::is_same_v<T, Half>) {
    constexpr auto kEachBlock = std::make_integer_sequence<int, kVectorBytes / kBlockBytes>();
    return {decode_halves(load_half_blocks(from, step, offset, kEachBlock)),
            decode_halves(load_half_blocks(from, step, offset + (kBlockBytes / 2), kEachBlock))};
  } else {
    using Bits = Vector<uint16_t>;
    constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<uint16_t>>();
    const auto bits = Bits(load_blocks(from, step, offset));
    return {Floats(interleave<kBlockLanes<T>, 0>(Bits{}, bits, kEachLane)),
            Floats(interleave<kBlockLanes<T>, 1>(Bits{}, bits, kEachLane))};
  }
}

// Transposes each of the small squares that are one block wide.
template <class T, size_t Rows>
[[gnu::always_inline]] inline void transpose_blocks(std::array<Vector<T>, Rows>& rows) {
  using namespace transposition;
  constexpr int kBlock = kBlockLanes<T>;
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>();
#pragma GCC unroll 2
  for (int step = kBlock / 2; step > 0; step /= 2) {
#pragma GCC unroll 8
    for (int pair = 0; pair < int{Rows} / 2; ++pair) {
      const int row = pair + (pair / step * step);
      const Vector<T> first = rows[row];
      rows[row] = interleave<kBlock, 0>(first, rows[row + step], kEachLane);
      rows[row + step] = interleave<kBlock, 1>(first, rows[row + step], kEachLane);
    }
  }
}

template <class T>
[[gnu::always_inline]] inline void transpose(Square<T>& rows) {
  using namespace transposition;
  constexpr int kBlock = kBlockLanes<T>;
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes<T>>();
  transpose_blocks<T>(rows);
#pragma GCC unroll 2
  for (int step = kBlock; step < kLanes<T>; step *= 2) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes<T> / 2; ++pair) {
      const int row = pair + (pair / step * step);
      const Vector<T> first = rows[row];
      rows[row] = alternate_blocks<kBlock, 0>(first, rows[row + step], kEachLane);
      rows[row + step] = alternate_blocks<kBlock, 1>(first, rows[row + step], kEachLane);
    }
  }
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

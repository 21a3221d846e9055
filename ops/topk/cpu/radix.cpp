#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "core/kernels/visit_dtype.h"
#include "ops/topk/cpu/kernels.h"

namespace backreel::detail::cpu {
namespace {

// The keys of one row, for any dtype, in the high bits of 64.
struct RowKeys {
  const void* scores;
  int64_t first, stride;
  bool largest;
  void (*read)(const RowKeys& row, Range positions, uint64_t* to);

  uint64_t operator[](int64_t position) const {
    uint64_t key = 0;
    read(*this, {position, position + 1}, &key);
    return key;
  }

  // Calls visit(position, key) in order.
  void for_each(Range positions, const auto& visit) const {
    std::array<uint64_t, 256> block;
    for (int64_t begin = positions.begin; begin < positions.end; begin += block.size()) {
      const Range batch{begin, std::min(positions.end, begin + std::ssize(block))};
      read(*this, batch, block.data());
      for (int64_t i = 0; i < batch.size(); ++i) visit(begin + i, block[i]);
    }
  }
};

template <class T>
void read_keys(const RowKeys& row, Range positions, uint64_t* to) {
  const T* scores = static_cast<const T*>(row.scores) + row.first;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    *to++ = uint64_t{rank_key(scores[position * row.stride], row.largest)} << (64 - (8 * sizeof(T)));
  }
}

struct Threshold {
  uint64_t key;
  int64_t ties;  // At most this many scores with just that key are among the best.
};

// Each pass over the window fixes one more digit of the k-th best key, until every key with that prefix is
// selected.
Threshold find_threshold(const RowKeys& keys, int64_t key_bits, Range window, int64_t k) {
  constexpr int kDigitBits = 12;
  Threshold found{0, k};
  for (int fixed = 0; fixed < key_bits; fixed += kDigitBits) {
    const int shift = std::max(64 - fixed - kDigitBits, 0);
    const uint64_t digits = uint64_t{1} << (64 - fixed - shift);
    std::array<uint32_t, 1U << kDigitBits> counts{};
    keys.for_each(window, [&](int64_t /*position*/, uint64_t key) {
      if (const uint64_t digit = (key ^ found.key) >> shift; digit < digits) ++counts[digit];
    });
    uint64_t digit = digits - 1;
    for (; std::cmp_less(counts[digit], found.ties); --digit) found.ties -= counts[digit];
    found.key |= digit << shift;
    if (std::cmp_equal(counts[digit], found.ties)) break;
  }
  return found;
}

// A position takes 32 bits. During the sort, a 64-bit slot caches its key's leading bits above those.
template <class Slot>
void sort_output(const TopKParams::Output& output, int64_t k, const RowKeys& keys) {
  constexpr auto kKeyBits = static_cast<Slot>(~uint64_t{0} << 32U);
  const auto slot_at = [&](int64_t i) -> Slot& {
    return static_cast<Slot*>(output.out)[output.first + (i * output.stride)];
  };
  auto slots = std::views::iota(uint32_t{0}, static_cast<uint32_t>(k)) | std::views::transform(slot_at);
  for (Slot& slot : slots) slot |= keys[slot] & kKeyBits;
  std::ranges::sort(slots, [&](Slot a, Slot b) {
    if (((a ^ b) & kKeyBits) != 0) return a > b;
    return std::pair(keys[a & ~kKeyBits], b) > std::pair(keys[b & ~kKeyBits], a);
  });
  for (Slot& slot : slots) slot &= ~kKeyBits;
}

void select_row(const TopKParams& params, TopKParams::Row row, const RowKeys& keys) {
  const Range window = params.window(row);
  const int64_t k = std::min(params.k, window.size());
  const TopKParams::Output output = params.output(row);
  Threshold threshold = find_threshold(keys, 8 * element_size(params.dtype), window, k);
  int64_t slot = 0;
  keys.for_each(window, [&](int64_t position, uint64_t key) {
    if (key > threshold.key || (key == threshold.key && threshold.ties-- > 0)) output.set(slot++, position);
  });
  while (slot < params.k) output.set(slot++, -1);
  if (!params.sorted) return;
  output.is_64_bit ? sort_output<uint64_t>(output, k, keys) : sort_output<uint32_t>(output, k, keys);
}

}  // namespace

void select_by_radix(const TopKParams& params, Range rows) {
  RowKeys keys{params.scores, 0, params.inner, params.largest, nullptr};
  visit_float(params.dtype, [&]<class T>() { keys.read = read_keys<T>; });
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    keys.first = params.first_score(params.row(i));
    select_row(params, params.row(i), keys);
  }
}

}  // namespace backreel::detail::cpu

#include <algorithm>
#include <array>
#include <ranges>

#include "selection.h"
#include "visit_dtype.h"

namespace backreel::detail::cpu {
namespace {

// The keys of one row, for any dtype.
struct RowKeys {
  const void* scores;
  int64_t first, stride;
  bool largest;
  uint64_t (*read)(const void* scores, int64_t offset, bool largest);

  uint64_t operator[](int64_t position) const { return read(scores, first + (position * stride), largest); }
};

template <class T>
uint64_t read_key(const void* scores, int64_t offset, bool largest) {
  return rank_key(static_cast<const T*>(scores)[offset], largest);
}

struct Threshold {
  uint64_t key;
  int64_t ties;  // How many scores with just that key are among the best.
};

// Each pass over the window fixes one more byte of the kth best key.
Threshold find_threshold(const RowKeys& keys, int64_t key_bytes, Range window, int64_t k) {
  Threshold found{0, k};
  for (int64_t shift = 8 * (key_bytes - 1); shift >= 0; shift -= 8) {
    std::array<int64_t, 256> counts{};
    for (int64_t position = window.begin; position < window.end; ++position) {
      const uint64_t digit = (keys[position] ^ found.key) >> shift;
      if (digit < counts.size()) ++counts[digit];
    }
    uint64_t digit = counts.size() - 1;
    for (; counts[digit] < found.ties; --digit) found.ties -= counts[digit];
    found.key |= digit << shift;
  }
  return found;
}

template <class Index>
void sort_best_first(const TopKKernel::Answers& answers, int64_t k, const RowKeys& keys) {
  const auto slot = [&](int64_t i) -> Index& {
    return static_cast<Index*>(answers.out)[answers.first + (i * answers.stride)];
  };
  auto slots = std::views::iota(uint32_t{0}, static_cast<uint32_t>(k)) | std::views::transform(slot);
  std::ranges::sort(slots, [&](Index a, Index b) { return std::pair(keys[a], b) > std::pair(keys[b], a); });
}

void select_row(const TopKKernel& kernel, TopKKernel::Row row, const RowKeys& keys) {
  const Range window = kernel.window(row);
  const int64_t k = std::min(kernel.k, window.size());
  const TopKKernel::Answers answers = kernel.answers(row);
  Threshold threshold = find_threshold(keys, element_size(kernel.dtype), window, k);
  int64_t slot = 0;
  for (int64_t position = window.begin; slot < k; ++position) {
    const uint64_t key = keys[position];
    if (key > threshold.key || (key == threshold.key && threshold.ties-- > 0)) answers.set(slot++, position);
  }
  while (slot < kernel.k) answers.set(slot++, -1);
  if (!kernel.best_first) return;
  answers.is_64_bit ? sort_best_first<int64_t>(answers, k, keys) : sort_best_first<int32_t>(answers, k, keys);
}

}  // namespace

void select_by_radix(const TopKKernel& kernel, Range rows) {
  RowKeys keys{kernel.scores, 0, kernel.inner, kernel.largest, nullptr};
  visit_float(kernel.dtype, [&]<class T>() { keys.read = read_key<T>; });
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    keys.first = kernel.first_score(kernel.row(i));
    select_row(kernel, kernel.row(i), keys);
  }
}

}  // namespace backreel::detail::cpu

#include <cmath>

#include "core/cpu/lookahead.h"
#include "core/kernels/visit_dtype.h"
#include "ops/topk/cpu/candidates.h"
#include "ops/topk/cpu/row_reader.h"
#include "ops/topk/cpu/kernels.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// A sample of the row gives a bar that somewhat more than k scores should reach. One pass collects those,
// and the best k of them are the answer. If too few reach the bar, the whole row is the sample.
template <class T>
class Selector {
 public:
  Selector(const TopKParams& params, Range rows)
      : params_(params),
        flip_(params.largest ? 0 : -1),
        most_candidates_((3 * std::min(params.k, params.length)) + kChunk),
        candidates_(scratch_, most_candidates_ + kChunk),
        reader_(params, rows.end, scratch_) {}

  // Rows must come in order.
  void select(int64_t index) {
    const TopKParams::Row row = params_.row(index);
    const Range window = params_.window(row);
    reader_.start(index, row, window);
    length_ = window.size();
    k_ = std::min(params_.k, length_);
    const Key* positions = nullptr;
    if (k_ > 0) {
      collect(bar_from_sample(std::clamp<int64_t>(length_ / kMinSample, 1, kMaxSkip)));
      if (candidates_.count < k_) collect(bar_from_sample(1));
      if (candidates_.count > k_) candidates_.keep_best(k_);
      positions = params_.best_first ? candidates_.sorted_positions() : candidates_.positions;
    }
    const TopKParams::Answers answers = params_.answers(row);
    answers.is_64_bit ? write<int64_t>(answers, window.begin, positions)
                      : write<int32_t>(answers, window.begin, positions);
  }

 private:
  using W = Wide<T>;
  using Key = KeyOf<T>;
  static constexpr int64_t kStep = kLanes<Key>;
  static constexpr int64_t kLine = 64 / sizeof(Key);  // Scores that are sampled together.
  static constexpr int64_t kChunk = RowReader<T>::kMaxAtOnce;
  static constexpr int64_t kMinSample = 2048;
  static constexpr int64_t kMaxSkip = 16;
  static constexpr Key kNoBar = kNoKey<Key> + 1;

  // Every `skip`th line is dealt out to groups, and the bar is one of the best groups' best. With no line
  // skipped, k scores are sure to reach it.
  Key bar_from_sample(int64_t skip) {
    int64_t rank = k_;
    if (skip > 1) {
      const double expected = static_cast<double>(k_) / static_cast<double>(skip);
      rank = std::min(k_, std::lround(expected + (3 * std::sqrt(expected)) + 2));
    }
    const int64_t groups = divide_up(2 * rank, kLine) * kLine;
    if (2 * groups * skip > length_) return kNoBar;

    Key* bests = candidates_.work;
    std::fill_n(bests, groups + kStep, kNoKey<Key>);
    const Key flip = flip_;
    const int64_t last = length_ - kLine;
    for (int64_t position = 0, group = 0; position <= last; position += skip * kLine) {
      const T* line = reader_.dense(position, kLine);
      for (int64_t i = 0; i < kLine; i += kStep) {
        store(bests + group + i, greater(load(bests + group + i), keys_of<W>(load_wide(line + i), flip)));
      }
      group = group + kLine < groups ? group + kLine : 0;
    }
    return kth_highest(bests, groups, rank, bests);
  }

  void collect(Key bar) {
    candidates_.count = 0;
    for (int64_t position = 0; position < length_; position += kChunk) {
      // A later score that only equals the worst of the best loses the tie.
      if (candidates_.count > most_candidates_) bar = candidates_.keep_best(k_) + 1;
      const int64_t count = std::min(kChunk, length_ - position);
      filter(reader_.dense(position, count), position, count, bar);
    }
  }

  void filter(const T* scores, int64_t first_position, int64_t count, Key bar) {
    Key* const keys = candidates_.keys;
    Key* const positions = candidates_.positions;
    int64_t found = candidates_.count;
    const Key flip = flip_;
    Vector<Key> at = lane_numbers<Key>() + static_cast<Key>(first_position);
    const auto offer = [&](Vector<Key> some) {
      const auto passing = Lanes<Key>::at_least(some, broadcast(bar));
      passing.store_from(some, keys + found);
      passing.store_from(at, positions + found);
      found += passing.count();
      at += static_cast<Key>(kStep);
    };
    int64_t i = 0;
    for (; i + kLine <= count; i += kLine) {
      fetch_ahead_of(scores + i);
      for (int64_t j = i; j < i + kLine; j += kStep) offer(keys_of<W>(load_wide(scores + j), flip));
    }
    for (; i < count; i += kStep) {
      const Vector<Key> some = keys_of<W>(load_wide(scores + i, count - i), flip);
      offer(lane_numbers<Key>() < static_cast<Key>(count - i) ? some : broadcast(kNoKey<Key>));
    }
    candidates_.count = found;
  }

  template <class Index>
  void write(const TopKParams::Answers& answers, int64_t first_position, const Key* positions) const {
    Index* out = static_cast<Index*>(answers.out) + answers.first;
    const int64_t found = k_;
    const int64_t slots = params_.k;
    const int64_t stride = answers.stride;
    for (int64_t slot = 0; slot < found; ++slot) {
      out[slot * stride] = static_cast<Index>(first_position + std::make_unsigned_t<Key>(positions[slot]));
    }
    for (int64_t slot = found; slot < slots; ++slot) out[slot * stride] = -1;
  }

  const TopKParams& params_;
  Key flip_;
  int64_t most_candidates_;
  Scratch scratch_;
  Candidates<Key> candidates_;
  RowReader<T> reader_;

  // Of the row at hand.
  int64_t length_ = 0, k_ = 0;
};

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void select_by_filter(ThisLevel /*level*/, const TopKParams& params, Range rows) {
  visit_float(params.dtype, [&]<class T>() {
    BACKREEL_LEVEL::Selector<T> selector(params, rows);
    for (int64_t i = rows.begin; i < rows.end; ++i) selector.select(i);
  });
}

}  // namespace backreel::detail::cpu

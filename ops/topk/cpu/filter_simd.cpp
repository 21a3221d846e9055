#include <cmath>

#include "core/cpu/large_scratch.h"
#include "core/cpu/prefetcher.h"
#include "core/kernels/visit_dtype.h"
#include "ops/topk/cpu/candidates.h"
#include "ops/topk/cpu/kernels.h"
#include "ops/topk/cpu/row_reader.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// A sample of the row gives a threshold that somewhat more than k scores should reach. One pass compacts
// those into candidates, and quickselect keeps the best k. If too few pass, the fallback samples the whole
// row.
template <class T>
class Selector {
 public:
  Selector(const TopKParams& params, Range rows)
      : params_(params),
        flip_(params.largest ? 0 : -1),
        max_candidates_((3 * std::min(params.k, params.length)) + kChunk),
        memory_(Candidates<Key>::bytes(max_candidates_ + kChunk)),
        candidates_(memory_.data(), max_candidates_ + kChunk),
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
      collect(estimate_threshold(std::clamp<int64_t>(length_ / kMinSample, 1, kMaxSkip)));
      if (candidates_.count < k_) collect(estimate_threshold(1));
      if (candidates_.count > k_) candidates_.keep_best(k_);
      positions = params_.sorted ? candidates_.sorted_positions() : candidates_.positions;
    }
    const TopKParams::Output output = params_.output(row);
    output.is_64_bit ? write<int64_t>(output, window.begin, positions)
                     : write<int32_t>(output, window.begin, positions);
  }

 private:
  using W = Wide<T>;
  using Key = KeyOf<T>;
  static constexpr int64_t kStep = kLanes<Key>;
  static constexpr int64_t kLine = 64 / sizeof(Key);  // Scores that are sampled together.
  static constexpr int64_t kChunk = RowReader<T>::kMaxChunk;
  static constexpr int64_t kMinSample = 2048;
  static constexpr int64_t kMaxSkip = 16;
  static constexpr Key kNoThreshold = kNoKey<Key> + 1;

  // Assigns the scores of every `skip`-th cache line to groups, round-robin, and takes the threshold from
  // among the groups' maxima. With a skip of 1, k scores are sure to reach it.
  Key estimate_threshold(int64_t skip) {
    int64_t rank = k_;
    if (skip > 1) {
      const double expected = static_cast<double>(k_) / static_cast<double>(skip);
      rank = std::min(k_, std::lround(expected + (3 * std::sqrt(expected)) + 2));
    }
    // A sample of the whole row pays only if its groups hold several scores each.
    const int64_t max_groups = length_ / std::max<int64_t>(skip, 2) / kLine * kLine;
    const int64_t groups = std::min(round_up(2 * rank, kLine), max_groups);
    if (groups < (skip == 1 ? 2 * rank : rank)) return kNoThreshold;

    Key* maxima = candidates_.work;
    std::fill_n(maxima, groups + kStep, kNoKey<Key>);
    const Key flip = flip_;
    const int64_t last = length_ - kLine;
    for (int64_t position = 0, group = 0; position <= last; position += skip * kLine) {
      const T* line = reader_.dense(position, kLine);
      for (int64_t i = 0; i < kLine; i += kStep) {
        store(maxima + group + i, greater(load(maxima + group + i), keys_of<W>(load_wide(line + i), flip)));
      }
      group = group + kLine < groups ? group + kLine : 0;
    }
    return quickselect(maxima, groups, rank, maxima);
  }

  void collect(Key threshold) {
    candidates_.count = 0;
    for (int64_t position = 0; position < length_; position += kChunk) {
      // A later score that only equals the k-th best loses the tie.
      if (candidates_.count > max_candidates_) threshold = candidates_.keep_best(k_) + 1;
      const int64_t count = std::min(kChunk, length_ - position);
      filter(reader_.dense(position, count), position, count, threshold);
    }
  }

  void filter(const T* scores, int64_t first_position, int64_t count, Key threshold) {
    Key* const keys = candidates_.keys;
    Key* const positions = candidates_.positions;
    int64_t found = candidates_.count;
    const Key flip = flip_;
    Vector<Key> at = lane_numbers<Key>() + static_cast<Key>(first_position);
    const auto append = [&](Vector<Key> batch) {
      const auto passing = Lanes<Key>::at_least(batch, broadcast(threshold));
      passing.compress_store(batch, keys + found);
      passing.compress_store(at, positions + found);
      found += passing.count();
      at += static_cast<Key>(kStep);
    };
    int64_t i = 0;
    for (; i + kLine <= count; i += kLine) {
      prefetch_ahead_of(scores + i);
      for (int64_t j = i; j < i + kLine; j += kStep) append(keys_of<W>(load_wide(scores + j), flip));
    }
    for (; i < count; i += kStep) {
      const Vector<Key> batch = keys_of<W>(load_wide(scores + i, count - i), flip);
      append(lane_numbers<Key>() < static_cast<Key>(count - i) ? batch : broadcast(kNoKey<Key>));
    }
    candidates_.count = found;
  }

  template <class Index>
  void write(const TopKParams::Output& output, int64_t first_position, const Key* positions) const {
    Index* out = static_cast<Index*>(output.out) + output.first;
    const int64_t found = k_;
    const int64_t slots = params_.k;
    const int64_t stride = output.stride;
    for (int64_t slot = 0; slot < found; ++slot) {
      out[slot * stride] = static_cast<Index>(first_position + std::make_unsigned_t<Key>(positions[slot]));
    }
    for (int64_t slot = found; slot < slots; ++slot) out[slot * stride] = -1;
  }

  const TopKParams& params_;
  Key flip_;
  int64_t max_candidates_;
  LargeScratch memory_;
  Candidates<Key> candidates_;
  Scratch scratch_;
  RowReader<T> reader_;

  // Of the current row.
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

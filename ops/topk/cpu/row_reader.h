#pragma once

#include <algorithm>

#include "core/cpu/scratch.h"
#include "ops/topk/cpu/kernels.h"

namespace backreel::detail::cpu {

// Gives a row's scores contiguously: in place if they are, else from a copy.
template <class T>
class RowReader {
 public:
  static constexpr int64_t kMaxChunk = 1024;

  RowReader(const TopKParams& params, int64_t end_row, Scratch& scratch)
      : params_(params),
        end_row_(end_row),
        copies_(params.inner > 1 ? scratch.take<T>(kMaxCopied) : nullptr) {}

  // Rows must come in order.
  void start(int64_t index, TopKParams::Row row, Range window) {
    scores_ =
        static_cast<const T*>(params_.scores) + params_.first_score(row) + (window.begin * params_.inner);
    step_ = params_.inner;
    // A cache line of padding keeps the copies from mapping to the same cache sets.
    const int64_t spacing = window.size() + (64 / sizeof(T));
    if (step_ == 1 || spacing > kMaxCopied) return;
    if (index >= copied_.end) {
      const int64_t rows =
          std::min({kMaxRowsCopied, kMaxCopied / spacing, step_ - row.group, end_row_ - index});
      deinterleave(rows, window.size(), spacing);
      copied_ = {index, index + rows};
    }
    scores_ = copies_ + ((index - copied_.begin) * spacing);
    step_ = 1;
  }

  // Valid until the next call.
  const T* dense(int64_t position, int64_t count) {
    if (step_ == 1) return scores_ + position;
    for (int64_t i = 0; i < count; ++i) copies_[i] = scores_[(position + i) * step_];
    return copies_;
  }

 private:
  static constexpr int64_t kMaxCopied = 1 << 18;

  [[gnu::noinline]] void deinterleave(int64_t rows, int64_t length, int64_t spacing) {
    const T* from = scores_;
    T* to = copies_;
    for (const T* end = to + length; to != end; ++to, from += step_) {
      for (int64_t row = 0; row < rows; ++row) to[row * spacing] = from[row];
    }
  }

  const TopKParams& params_;
  int64_t end_row_;
  T* copies_;
  Range copied_{0, 0};  // Rows of one query, which share a window.
  const T* scores_ = nullptr;
  int64_t step_ = 1;
};

}  // namespace backreel::detail::cpu

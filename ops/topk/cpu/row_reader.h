#pragma once

#include <algorithm>

#include "cpu/scratch.h"
#include "selection.h"

namespace backreel::detail::cpu {

// Hands out a row's scores next to each other, where they lie if they can be.
template <class T>
class RowReader {
 public:
  static constexpr int64_t kMostAtOnce = 1024;

  RowReader(const TopKKernel& kernel, int64_t end_row, Scratch& scratch)
      : kernel_(kernel),
        end_row_(end_row),
        copies_(kernel.inner > 1 ? scratch.take<T>(kMostCopied) : nullptr) {}

  // Rows must come in order.
  void start(int64_t index, TopKKernel::Row row, Range window) {
    scores_ =
        static_cast<const T*>(kernel_.scores) + kernel_.first_score(row) + (window.begin * kernel_.inner);
    step_ = kernel_.inner;
    // A line further apart, the copies do not compete for the same sets of the cache.
    const int64_t spacing = window.size() + (64 / sizeof(T));
    if (step_ == 1 || spacing > kMostCopied) return;
    if (index >= copied_.end) {
      const int64_t rows =
          std::min({kBundledRows, kMostCopied / spacing, step_ - row.group, end_row_ - index});
      copy_apart(rows, window.size(), spacing);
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
  static constexpr int64_t kMostCopied = 1 << 18;

  [[gnu::noinline]] void copy_apart(int64_t rows, int64_t length, int64_t spacing) {
    const T* from = scores_;
    T* to = copies_;
    for (const T* end = to + length; to != end; ++to, from += step_) {
      for (int64_t row = 0; row < rows; ++row) to[row * spacing] = from[row];
    }
  }

  const TopKKernel& kernel_;
  int64_t end_row_;
  T* copies_;
  Range copied_{0, 0};  // Rows of one query, which share a window.
  const T* scores_ = nullptr;
  int64_t step_ = 1;
};

}  // namespace backreel::detail::cpu

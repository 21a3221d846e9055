#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail::cpu {

// Prefetches into L2. The address is an integer because it need not be valid.
inline void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

// For a loop that reads in order. The hardware prefetcher stops at the end of each page.
inline void prefetch_ahead_of(const void* reading) {
  prefetch_line(reinterpret_cast<uintptr_t>(reading) + 8192);
}

// Prefetches the memory that is needed next, a few cache lines at a time, while a kernel computes. The
// hardware prefetcher starts only when the reading does.
class Prefetcher {
 public:
  static constexpr int64_t kLineBytes = 64;

  Prefetcher() = default;

  // `rows` rows of `length` elements, which start `stride` elements apart.
  template <class T>
  Prefetcher(const T* first, int64_t length, int64_t rows = 1, int64_t stride = 0)
      : row_(reinterpret_cast<uintptr_t>(first)),
        row_bytes_(length * sizeof(T)),
        stride_bytes_(stride * sizeof(T)),
        rows_left_(length > 0 ? rows : 0) {}

  // How many lines to fetch at each step, to finish within `steps`.
  int64_t lines_per_step(int64_t steps) const {
    return divide_up(rows_left_ * divide_up(row_bytes_, kLineBytes), steps);
  }

  void fetch(int64_t lines) {
    for (; lines > 0 && rows_left_ > 0; --lines) {
      prefetch_line(row_ + done_);
      done_ += kLineBytes;
      if (done_ < row_bytes_) continue;
      row_ += stride_bytes_;
      done_ = 0;
      --rows_left_;
    }
  }

 private:
  uintptr_t row_ = 0;
  int64_t row_bytes_ = 0, stride_bytes_ = 0, rows_left_ = 0, done_ = 0;
};

}  // namespace backreel::detail::cpu

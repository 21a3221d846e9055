#pragma once

#include <cstdint>

#include "core/kernels/host_device.h"

namespace backreel::detail::cpu {

// Into the second-level cache. Any address will do, which is why it is no pointer.
inline void fetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

// For a loop that reads in order. The processor's own prefetcher stops at the end of each page.
inline void fetch_ahead_of(const void* reading) { fetch_line(reinterpret_cast<uintptr_t>(reading) + 8192); }

// Fetches memory that is needed next, a few lines at a time, while a kernel computes. The processor's own
// prefetcher starts only when the reading does.
class Lookahead {
 public:
  static constexpr int64_t kLineBytes = 64;

  Lookahead() = default;

  // `runs` stretches of `length` elements, which start `stride` elements apart.
  template <class T>
  Lookahead(const T* first, int64_t length, int64_t runs = 1, int64_t stride = 0)
      : run_(reinterpret_cast<uintptr_t>(first)),
        run_bytes_(length * sizeof(T)),
        stride_bytes_(stride * sizeof(T)),
        runs_left_(length > 0 ? runs : 0) {}

  // How many lines to fetch at each step, to be done in time.
  int64_t lines_per_step(int64_t steps) const {
    return divide_up(runs_left_ * divide_up(run_bytes_, kLineBytes), steps);
  }

  void fetch(int64_t lines) {
    for (; lines > 0 && runs_left_ > 0; --lines) {
      fetch_line(run_ + done_);
      done_ += kLineBytes;
      if (done_ < run_bytes_) continue;
      run_ += stride_bytes_;
      done_ = 0;
      --runs_left_;
    }
  }

 private:
  uintptr_t run_ = 0;
  int64_t run_bytes_ = 0, stride_bytes_ = 0, runs_left_ = 0, done_ = 0;
};

}  // namespace backreel::detail::cpu

#pragma once

#include <forward_list>
#include <vector>

#include "core/cpu/scratch.h"
#include "core/kernels/host_device.h"

// Rows in a thread's memory, for kernels whose widths have no limit.
namespace backreel::detail::cpu {

// A width in whole vectors and whole tiles of every level.
constexpr int64_t padded(int64_t width) { return round_up(width, 16); }

template <class T>
struct Rows {
  T* first;
  int64_t stride;

  T* operator[](int64_t row) const { return first + (row * stride); }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// Scratch, and past its limit the heap, which only rows of thousands of features reach.
template <class W>
class Workspace {
 public:
  [[gnu::noinline]] W* take(int64_t count) {
    bytes_ += padded(count) * sizeof(W);
    return bytes_ <= Scratch::kMaxBytes ? scratch_.take<W>(count) : heap_.emplace_front(count).data();
  }

  // An odd number of cache lines apart, which spreads a column over the sets of the cache.
  Rows<W> take_rows(int64_t rows, int64_t width) {
    const int64_t stride = padded(width) | (64 / sizeof(W));
    return {take(rows * stride), stride};
  }

 private:
  Scratch scratch_;
  int64_t bytes_ = 0;
  std::forward_list<std::vector<W>> heap_;
};

}  // namespace backreel::detail::cpu

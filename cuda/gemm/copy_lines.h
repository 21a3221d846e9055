#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/primitives/alignment.h"
#include "cuda/primitives/divisor.h"

namespace backreel::detail::gpu {

// A batch of matrices as lines of adjacent bytes: their rows, or their columns if they are column-major. The
// address and every size in bytes are even.
struct Lines {
  std::byte* data;
  int64_t matrices, lines, line_bytes;
  int64_t matrix_stride, line_stride;  // In bytes.

  BACKREEL_HOST_DEVICE std::byte* line(int64_t matrix, int64_t index) const {
    return data + (matrix * matrix_stride) + (index * line_stride);
  }
};

// Copies between matrices of any alignments, in aligned 16-byte accesses but at the ends of a line. What the
// source lacks of the destination's lines is zero.
class CopyLines {
 public:
  CopyLines(const Lines& to, const Lines& from)
      : to_(to),
        from_(from),
        // A line that starts inside a pack reaches into one more.
        threads_per_line_(divide_up(divide_up(to.line_bytes, kPackBytes) + 1, kPacksPerThread)),
        by_threads_(threads_per_line_),
        by_lines_(to.lines) {}

  int64_t threads() const { return to_.matrices * to_.lines * threads_per_line_; }
  void run(Gpu device) const;

  // Adjacent threads write adjacent packs of the destination.
  BACKREEL_HOST_DEVICE void operator()(int64_t thread) const {
    const int64_t all_lines = by_threads_.quotient(thread);
    const int64_t matrix = by_lines_.quotient(all_lines);
    const int64_t line = all_lines - (matrix * to_.lines);
    const bool has_source = line < from_.lines;
    std::byte* to = to_.line(matrix, line);
    const std::byte* from = from_.line(matrix, has_source ? line : 0);
    const int64_t start = ((thread - (all_lines * threads_per_line_)) * kPackBytes) - misalignment(to, 0);
    for (int64_t first = start; first < to_.line_bytes; first += threads_per_line_ * kPackBytes) {
      copy_pack(to, from, has_source ? from_.line_bytes : 0, first);
    }
  }

 private:
  // Finding its line costs a thread more than a pack does.
  static constexpr int kPacksPerThread = 4;

  struct alignas(kPackBytes) Words {
    std::array<uint32_t, 4> words;
  };

  // The pack starts at byte `first` of the line, which is negative if the line starts inside it.
  BACKREEL_HOST_DEVICE void copy_pack(std::byte* to, const std::byte* from, int64_t from_bytes,
                                      int64_t first) const {
    const int shift = misalignment(from, first);
    const int64_t low = first - shift;
    const int64_t high = shift == 0 ? low : low + kPackBytes;
    if (low >= 0 && high + kPackBytes <= from_bytes && first + kPackBytes <= to_.line_bytes) {
      return store(to + first, shifted(load<Words>(from + low), load<Words>(from + high), shift));
    }
    // All loads come before the first store, so that they overlap.
    std::array<uint16_t, kPackBytes / 2> halves{};
    for (int64_t i = 0; i < kPackBytes / 2; ++i) {
      const int64_t at = first + (2 * i);
      if (at >= 0 && at < from_bytes) halves[i] = load<uint16_t>(from + at);
    }
    for (int64_t i = 0; i < kPackBytes / 2; ++i) {
      const int64_t at = first + (2 * i);
      if (at >= 0 && at < to_.line_bytes) store(to + at, halves[i]);
    }
  }

  static BACKREEL_HOST_DEVICE int misalignment(const std::byte* line, int64_t at) {
    return static_cast<int>((reinterpret_cast<uintptr_t>(line) + at) % kPackBytes);
  }

  template <class T>
  static BACKREEL_HOST_DEVICE T load(const std::byte* from) {
    return *reinterpret_cast<const T*>(from);
  }

  template <class T>
  static BACKREEL_HOST_DEVICE void store(std::byte* to, const T& value) {
    *reinterpret_cast<T*>(to) = value;
  }

  // The 16 bytes from byte `shift` of two packs on. Constant indices keep the words in registers.
  static BACKREEL_HOST_DEVICE Words shifted(const Words& low, const Words& high, int shift) {
    std::array<uint32_t, 8> both{};
    for (int i = 0; i < 8; ++i) both[i] = i < 4 ? low.words[i] : high.words[i - 4];
    for (int i = 0; i < 6; ++i) both[i] = (shift & 8) != 0 ? both[i + 2] : both[i];
    for (int i = 0; i < 5; ++i) both[i] = (shift & 4) != 0 ? both[i + 1] : both[i];
    Words result{};
    for (int i = 0; i < 4; ++i) {
      result.words[i] = (shift & 2) != 0 ? (both[i] >> 16U) | (both[i + 1] << 16U) : both[i];
    }
    return result;
  }

  Lines to_, from_;
  int64_t threads_per_line_;
  Divisor by_threads_, by_lines_;
};

}  // namespace backreel::detail::gpu

#include <algorithm>
#include <functional>

#include "core/cpu/parallel.h"
#include "core/cpu/prefetcher.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/token_shift/token_shift_params.h"

// A task takes a range of tokens. A second pass copies the last token of each sequence to carry_out.
namespace backreel::detail {
namespace {

template <class T>
class Shifter {
 public:
  explicit Shifter(const TokenShiftParams& params) : params_(params), width_(params.width) {}

  void shift_token(int64_t token) const {
    const int64_t sequence = params_.sequences.sequence_of(token);
    const Range range = params_.sequences.range(sequence);
    const int64_t neighbour = params_.reversed ? token + 1 : token - 1;
    const T* before =
        neighbour >= range.begin && neighbour < range.end ? token_row(neighbour) : carried(sequence);
    const T* current = token_row(token);
    T* out = static_cast<T*>(params_.out) + (token * width_);
    if (before == nullptr) {
      BACKREEL_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < width_; ++i) out[i] = convert<T>(0 - widen(current[i]));
    } else {
      subtract(before, current, out);
    }
  }

  void carry_sequence(int64_t sequence) const {
    const Range range = params_.sequences.range(sequence);
    const T* last =
        range.size() > 0 ? token_row(params_.reversed ? range.begin : range.end - 1) : carried(sequence);
    T* out = static_cast<T*>(params_.carry_out) + (sequence * width_);
    last == nullptr ? std::fill_n(out, width_, T{}) : std::copy_n(last, width_, out);
  }

 private:
  // In blocks, because a loop that also prefetches would not be vectorised.
  void subtract(const T* before, const T* current, T* out) const {
    constexpr int64_t kLine = cpu::Prefetcher::kLineBytes / sizeof(T);
    constexpr int64_t kBlock = 4 * kLine;
    const auto subtract_range = [&](int64_t first, int64_t count) {
      BACKREEL_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < count; ++i) {
        out[first + i] = convert<T>(widen(before[first + i]) - widen(current[first + i]));
      }
    };
    const T* unread = std::max(before, current, std::less());
    int64_t first = 0;
    for (; first + kBlock <= width_; first += kBlock) {
      for (int64_t i = 0; i < kBlock; i += kLine) {
        cpu::prefetch_ahead_of(unread + first + i);
        cpu::prefetch_ahead_of(out + first + i);
      }
      subtract_range(first, kBlock);
    }
    subtract_range(first, width_ - first);
  }

  const T* token_row(int64_t token) const { return static_cast<const T*>(params_.in) + (token * width_); }

  // Null for zeros.
  const T* carried(int64_t sequence) const {
    return params_.carry_in == nullptr ? nullptr
                                       : static_cast<const T*>(params_.carry_in) + (sequence * width_);
  }

  const TokenShiftParams& params_;
  int64_t width_;
};

}  // namespace

void TokenShiftParams::run(Cpu /*cpu*/) const {
  if (width == 0) return;
  visit_float(dtype, [this]<class T>() {
    const Shifter<T> shifter(*this);
    if (out != nullptr) {
      cpu::parallel_for(sequences.tokens, cpu::grain_for(width), [&](int64_t begin, int64_t end) {
        cpu::vectorised([shifter, begin, end] {
          for (int64_t token = begin; token < end; ++token) shifter.shift_token(token);
        });
      });
    }
    if (carry_out != nullptr) {
      cpu::parallel_for_each(sequences.count, width, [shifter](int64_t i) { shifter.carry_sequence(i); });
    }
  });
}

}  // namespace backreel::detail

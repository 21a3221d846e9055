#pragma once

#include "ops/gemm/cpu/packing.h"
#include "ops/gemm/cpu/plan.h"

// The CPU GEMM's epilogue: adds the addend, rounds, applies the activation, and stores.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class Out>
class Epilogue {
 public:
  using W = Wide<Out>;

  Epilogue(const GemmPlan& plan, const Block& block, Range rows)
      : batch_(plan.batch()),
        offset_(block.problem.out_offset + (rows.begin * block.problem.n) + block.columns.begin),
        stride_(block.problem.n),
        rows_(rows.size()),
        columns_(block.columns.size()),
        is_non_temporal_(plan.is_non_temporal()) {}

  Prefetcher prefetcher() const {
    return is_non_temporal_ ? Prefetcher() : Prefetcher(out(0), columns_, rows_, stride_);
  }

  void write(Panels<W> accumulator) const {
    std::visit([&](const auto& activation) { write(accumulator, activation); }, batch_.activation);
  }

 private:
  template <class Function>
  [[gnu::noinline]] void write(Panels<W> accumulator, const Function& activation) const {
    const bool is_plain = batch_.addend == nullptr && std::is_same_v<Function, Identity>;
    for (int64_t row = 0; row < rows_; ++row) {
      Out* to = out(row);
      int64_t column = 0;
      if (is_plain) column = write_plain(accumulator.at(row, 0), accumulator.panel_stride, to);
      for (; column < columns_; column += kLanes<W>) {
        const int64_t count = columns_ - column;
        Vector<W> values = load(accumulator.at(row, column));
        if (batch_.addend != nullptr) values += load_wide(addend(row) + column, count);
        store_narrowed(to + column, activated(values, activation), count);
      }
    }
  }

  Out* out(int64_t row) const { return static_cast<Out*>(batch_.out) + offset_ + (row * stride_); }
  const Out* addend(int64_t row) const {
    return static_cast<const Out*>(batch_.addend) + offset_ + (row * stride_);
  }

  // Writes a row's whole panels, and says how many columns that was.
  int64_t write_plain(const W* from, int64_t panel_stride, Out* to) const {
    constexpr int64_t kWidth = Panels<W>::kWidth;
    const int64_t whole = columns_ / kWidth * kWidth;
    const bool is_non_temporal = is_non_temporal_ && reinterpret_cast<uintptr_t>(to) % sizeof(Words) == 0;
    for (const Out* end = to + whole; to != end; to += kWidth, from += panel_stride) {
      const auto first = narrowed<Out>(load(from));
      const auto second = narrowed<Out>(load(from + kLanes<W>));
      if (!is_non_temporal) {
        store(to, first);
        store(to + kLanes<W>, second);
      } else if constexpr (NarrowFloat<Out>) {
        stream(to, joined(first, second));
      } else {
        stream(to, Words(first));
        stream(to + kLanes<W>, Words(second));
      }
    }
    return whole;
  }

  static Vector<W> activated(Vector<W> values, Identity /*activation*/) { return values; }

  // As if a separate op had read the rounded result.
  static Vector<W> activated(Vector<W> values, const auto& activation) {
    std::array<Out, kLanes<W>> rounded;
    store(rounded.data(), narrowed<Out>(values));
    std::array<W, kLanes<W>> lanes;
    store(lanes.data(), load_wide(rounded.data()));
#pragma GCC unroll 1  // Unrolled first, it would not be vectorised.
    for (W& lane : lanes) lane = activation.value(lane);
    return load(lanes.data());
  }

  const GemmBatch& batch_;
  int64_t offset_, stride_, rows_, columns_;
  bool is_non_temporal_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

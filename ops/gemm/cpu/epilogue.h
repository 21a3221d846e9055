#pragma once

#include "ops/gemm/cpu/packing.h"
#include "ops/gemm/cpu/plan.h"

// The way from finished sums to the output.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class Out>
class Output {
 public:
  using W = Wide<Out>;

  Output(const ProductPlan& plan, const Block& block, Range rows)
      : products_(plan.products()),
        offset_(block.product.out_offset + (rows.begin * block.product.n) + block.columns.begin),
        stride_(block.product.n),
        rows_(rows.size()),
        columns_(block.columns.size()),
        streams_(plan.streams()) {}

  Lookahead lookahead() const { return streams_ ? Lookahead() : Lookahead(out(0), columns_, rows_, stride_); }

  [[gnu::noinline]] void write(Panels<W> sums) const {
    const bool is_plain = products_.addend == nullptr && !products_.finish.relu;
    for (int64_t row = 0; row < rows_; ++row) {
      Out* to = out(row);
      int64_t column = 0;
      if (is_plain) column = write_plain(sums.at(row, 0), sums.panel_stride, to);
      for (; column < columns_; column += kLanes<W>) {
        const int64_t count = columns_ - column;
        Vector<W> values = load(sums.at(row, column));
        if (products_.addend != nullptr) values += load_wide(addend(row) + column, count);
        store_narrowed(to + column, activated(values), count);
      }
    }
  }

 private:
  Out* out(int64_t row) const { return static_cast<Out*>(products_.out) + offset_ + (row * stride_); }
  const Out* addend(int64_t row) const {
    return static_cast<const Out*>(products_.addend) + offset_ + (row * stride_);
  }

  // Writes a row's whole panels, and says how many columns that was.
  int64_t write_plain(const W* from, int64_t panel_stride, Out* to) const {
    constexpr int64_t kWidth = Panels<W>::kWidth;
    const int64_t whole = columns_ / kWidth * kWidth;
    const bool streams = streams_ && reinterpret_cast<uintptr_t>(to) % sizeof(Words) == 0;
    for (const Out* end = to + whole; to != end; to += kWidth, from += panel_stride) {
      const auto first = narrowed<Out>(load(from));
      const auto second = narrowed<Out>(load(from + kLanes<W>));
      if (!streams) {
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

  // As if a separate op had read the rounded product.
  Vector<W> activated(Vector<W> values) const {
    if (!products_.finish.relu) return values;
    std::array<Out, kLanes<W>> rounded;
    store(rounded.data(), narrowed<Out>(values));
    values = load_wide(rounded.data());
    values = values <= 0 ? Vector<W>{} : values;
    return products_.finish.square ? values * values : values;
  }

  const Products& products_;
  int64_t offset_, stride_, rows_, columns_;
  bool streams_;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

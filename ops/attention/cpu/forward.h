#pragma once

#include "ops/attention/cpu/tiles.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// The forward pass, with an online softmax.
template <class W>
class ForwardWorker {
 public:
  ForwardWorker(AttentionPlan& plan, RowAccess<W> access) : block_(plan, access), results_(plan, access) {}

  void run(const AttentionTask& task) {
    block_.task = task;
    const int64_t rows = round_up(task.rows.size(), kPanel<W>);
    for (int64_t row = 0; row < rows; row += kPanel<W>) {
      block_.read_panel(params_.q, params_.width, row, block_.staging, block_.q[row]);
    }
    std::fill_n(out_.first, rows * out_.width, W{0});
    std::fill_n(max_, rows, kNoMax<W>);
    std::fill_n(sum_, rows, W{0});

    for (Range tile = block_.tile_at(task.keys.begin); tile.size() > 0; tile = block_.tile_at(tile.end)) {
      block_.read_tile(tile);
      for (int64_t row = 0; row < rows; row += kPanel<W>) {
        const Range keys = task.keys_of(block_.panel_at(row), tile);
        if (keys.size() == 0) continue;
        block_.score(row, tile, keys, scores_);
        const std::array<W, kPanel<W>> kept = weigh(row, keys.size());
        multiply_panel(transposed(block_.v.from(keys.begin - tile.begin)), scores_, params_.value_width,
                       keys.size(), out_[row], kept.data(), block_.next_v);
      }
    }

    for (int64_t row = 0; row < task.rows.size(); ++row) {
      if (row % kPanel<W> == 0) transpose_rows(out_[row], out_.width, kPanel<W>, block_.staging);
      results_.put(task, task.groups.begin, task.rows.begin + row, block_.staging[row % kPanel<W>], max_[row],
                   sum_[row]);
    }
    results_.finish(task, block_.staging.first);
  }

 private:
  // Turns a panel's scores into weights under its new max, and returns what remains of the earlier weights.
  [[gnu::noinline]] std::array<W, kPanel<W>> weigh(int64_t row, int64_t keys) const {
    const Weight<W> weight(params_.scale);
    W* const first = scores_.first;
    const W* end = scores_[keys];
    std::array<Vector<W>, kTileVectors> max;
    std::array<Vector<W>, kTileVectors> sum{};
    for (int i = 0; i < kTileVectors; ++i) max[i] = load(max_ + row + (i * kLanes<W>));
#pragma GCC unroll 1
    for (const W* at = first; at != end;) {
      for (int i = 0; i < kTileVectors; ++i, at += kLanes<W>) max[i] = greater(max[i], load(at));
    }
    for (W* at = first; at != end;) {
#pragma GCC unroll 4
      for (int i = 0; i < kTileVectors; ++i, at += kLanes<W>) {
        const Vector<W> weights = weight(load(at), max[i]);
        store(at, weights);
        sum[i] += weights;
      }
    }
    std::array<W, kPanel<W>> kept;
#pragma GCC unroll 4
    for (int i = 0; i < kTileVectors; ++i, row += kLanes<W>) {
      const Vector<W> factor = weight(load(max_ + row), max[i]);
      store(&kept[i * kLanes<W>], factor);
      store(sum_ + row, multiply_add(load(sum_ + row), factor, sum[i]));
      store(max_ + row, max[i]);
    }
    return kept;
  }

  RowBlock<W> block_;
  Results<W> results_;
  const AttentionParams& params_ = block_.params;
  RowPanels<W> out_ = block_.take_panels(params_.value_width);
  Rows<W> scores_{block_.memory.take(block_.max_keys * kPanel<W>), kPanel<W>};
  W* max_ = block_.memory.take(block_.max_rows);
  W* sum_ = block_.memory.take(block_.max_rows);
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

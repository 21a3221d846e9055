#pragma once

#include <thread>

#include "ops/attention/cpu/tiles.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

// The backward pass, in five products. A task owns its rows of dq. It adds its share of dk and dv a tile at a
// time, behind the task before it, so the order of each sum is fixed, and only the additions take turns.
template <class W>
class BackwardWorker {
 public:
  BackwardWorker(AttentionPlan& plan, RowAccess<W> access, const AttentionGradients& gradients)
      : plan_(plan), gradients_(gradients), block_(plan, access) {}

  void run(const AttentionTask& task) {
    block_.task = task;
    const int64_t rows = task.rows.size();
    for (int64_t row = 0; row < rows; row += kPanel<W>) prepare(row);

    for (Range tile = block_.tile_at(task.keys.begin); tile.size() > 0; tile = block_.tile_at(tile.end)) {
      block_.read_tile(tile);
      for (int64_t row = 0; row < rows; row += kPanel<W>) differentiate(row, tile);
      // The tile's k and v have been used, and their gradients take their place.
      multiply(as_is(p_), dy_rows_, tile.size(), params_.value_width, rows, block_.v,
               block_.prefetcher(gradients_.dv_sums, params_.value_width, tile, sizeof(W)));
      multiply(as_is(ds_), q_rows_, tile.size(), params_.width, rows, block_.k,
               block_.prefetcher(gradients_.dk_sums, params_.width, tile, sizeof(W)));
      if (tile.end > task.previous_keys_begin) {
        while (plan_.progress(task.index - 1) < tile.end) std::this_thread::yield();
      }
      add(tile, block_.k, params_.width, gradients_.dk_sums, gradients_.dk, params_.scale);
      add(tile, block_.v, params_.value_width, gradients_.dv_sums, gradients_.dv, 1);
      plan_.progress(task.index) = tile.end;
    }

    for (int64_t row = 0; row < rows; ++row) {
      if (row % kPanel<W> == 0) transpose_rows(dq_[row], dq_.width, kPanel<W>, block_.staging);
      block_.access.write(gradients_.dq, place_at(row), params_.width, block_.staging[row % kPanel<W>],
                          params_.scale);
    }
  }

 private:
  Place place_at(int64_t row) const {
    return place_of_row(block_.task, block_.task.groups.begin, block_.task.rows.begin + row);
  }

  void prepare(int64_t row) const {
    block_.read_panel(params_.q, params_.width, row, q_rows_.from(row), block_.q[row]);
    block_.read_panel(gradients_.dy, params_.value_width, row, dy_rows_.from(row), dy_[row]);
    block_.read_panel(params_.out, params_.value_width, row, block_.staging, out_);
    std::fill_n(dq_[row].first, kPanel<W> * dq_.width, W{0});
    // In the order of the product for dp, so that the two cancel where one key has all the weight.
    for (int64_t lane = 0; lane < kPanel<W>; lane += kLanes<W>) {
      Vector<W> delta{};
      for (int64_t i = 0; i < params_.value_width; ++i) {
        delta = multiply_add(load(out_[i] + lane), load(dy_[row][i] + lane), delta);
      }
      store(delta_ + row + lane, delta);
    }
    for (int64_t i = row; i < row + kPanel<W>; ++i) {
      const auto [max, sum] =
          i < block_.task.rows.size() ? statistics_at<W>(params_, place_at(i)) : SoftmaxStatistics<W>{0, 1};
      max_[i] = max;
      inverse_sum_[i] = inverse_of(sum);
    }
  }

  // Works out a panel's columns of p and ds, and adds to its dq.
  [[gnu::noinline]] void differentiate(int64_t row, Range tile) {
    const Range keys = block_.task.keys_of(block_.panel_at(row), tile);
    const Range seen{keys.begin - tile.begin, keys.end - tile.begin};
    if (seen.size() > 0) {
      const Rows<W> p = p_.from(seen.begin, row);
      const Rows<W> ds = ds_.from(seen.begin, row);
      block_.score(row, tile, keys, p);
      multiply_panel(as_is(block_.v.from(seen.begin)), dy_[row], seen.size(), params_.value_width, ds,
                     kNothing<W>, block_.next_v);
      const Weight<W> weight(params_.scale);
      for (int64_t lane = 0; lane < kPanel<W>; lane += kLanes<W>) {
        const Vector<W> max = load(max_ + row + lane);
        const Vector<W> inverse_sum = load(inverse_sum_ + row + lane);
        const Vector<W> delta = load(delta_ + row + lane);
        for (int64_t key = 0; key < seen.size(); ++key) {
          const Vector<W> probability = weight(load(p[key] + lane), max) * inverse_sum;
          store(p[key] + lane, probability);
          store(ds[key] + lane, probability * (load(ds[key] + lane) - delta));
        }
      }
      multiply_panel(transposed(block_.k.from(seen.begin)), ds, params_.width, seen.size(), dq_[row],
                     kOnes<W>.data(), block_.next_v);
    }
    for (const Range unseen : {Range{0, seen.begin}, Range{seen.end, round_up(tile.size(), kTileHeight)}}) {
      for (int64_t key = unseen.begin; key < unseen.end; ++key) {
        std::fill_n(p_[key] + row, kPanel<W>, W{0});
        std::fill_n(ds_[key] + row, kPanel<W>, W{0});
      }
    }
  }

  // The first task to reach a key starts its sum, and the last one writes its gradient.
  [[gnu::noinline]] void add(Range tile, Rows<W> shares, int64_t width, const Heads& sums,
                             const Heads& gradient, W factor) const {
    const AttentionTask& task = block_.task;
    for (int64_t key = tile.begin; key < tile.end; ++key) {
      const Place place = place_of_key(task, task.groups.begin, key);
      W* share = shares[key - tile.begin];
      if (key >= task.previous_keys_begin) {
        add_row(share, sums.at<W>(place.batch, place.token, place.head), width, W{1});
      }
      key < task.next_keys_end ? write_row<W>(sums, place, width, share, 1)
                               : block_.access.write(gradient, place, width, share, factor);
    }
  }

  AttentionPlan& plan_;
  const AttentionGradients& gradients_;
  RowBlock<W> block_;
  const AttentionParams& params_ = block_.params;
  RowPanels<W> dy_ = block_.take_panels(params_.value_width);
  RowPanels<W> dq_ = block_.take_panels(params_.width);
  Rows<W> out_{block_.memory.take(dy_.width * kPanel<W>), kPanel<W>};
  Rows<W> q_rows_ = block_.memory.take_rows(block_.max_rows, params_.width);
  Rows<W> dy_rows_ = block_.memory.take_rows(block_.max_rows, params_.value_width);
  // [keys, rows]: the probabilities, and the gradient of the scaled scores.
  Rows<W> p_ = block_.memory.take_rows(block_.max_keys, block_.max_rows);
  Rows<W> ds_ = block_.memory.take_rows(block_.max_keys, block_.max_rows);
  W* max_ = block_.memory.take(block_.max_rows);
  W* inverse_sum_ = block_.memory.take(block_.max_rows);
  W* delta_ = block_.memory.take(block_.max_rows);  // dy . out
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

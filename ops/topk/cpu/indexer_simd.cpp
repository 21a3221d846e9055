#include "core/cpu/simd/vectors.h"
#include "core/cpu/workspace.h"
#include "core/kernels/visit_dtype.h"
#include "ops/topk/cpu/indexer.h"

// Each lane has a key of its own, and sums its features and then its heads in order. So a score does not
// depend on its place in a panel or a block.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// All that the kernel knows of the dtype. `to` has a padded width.
template <class T>
void widen_head(const Heads& x, int64_t batch, int64_t token, int64_t head, int64_t width, Wide<T>* to) {
  const T* from = x.at<T>(batch, token, head);
  for (int64_t i = 0; i < width; i += kLanes<Wide<T>>) store(to + i, load_wide(from + i, width - i));
}

template <class W>
class BlockScorer {
 public:
  BlockScorer(const IndexerParams& params, decltype(&widen_head<W>) widen)
      : params_(params),
        tasks_(params),
        widen_(widen),
        heads_(workspace_.take_rows(tasks_.queries * params.heads, params.width)),
        key_(workspace_.take(padded(params.width))),
        panel_{workspace_.take(params.width * kPanelKeys), kPanelKeys},
        totals_{workspace_.take(tasks_.queries * kPanelKeys), kPanelKeys} {}

  [[gnu::noinline]] void run(int64_t task) const {
    const int64_t block = task / tasks_.key_blocks;
    const int64_t batch = block / tasks_.query_blocks;
    const int64_t first_query = block % tasks_.query_blocks * tasks_.queries;
    const int64_t queries = std::min(tasks_.queries, params_.queries - first_query);
    const int64_t first_row = (batch * params_.queries) + first_query;
    const int64_t first_key = task % tasks_.key_blocks * IndexerTasks::kKeys;
    const Range keys = wanted({first_row, first_row + queries}, {first_key, first_key + IndexerTasks::kKeys});
    if (keys.size() <= 0) return;

    const int64_t heads = queries * params_.heads;
    for (int64_t i = 0; i < heads; ++i) {
      widen_(params_.q, batch, first_query + (i / params_.heads), i % params_.heads, params_.width,
             heads_[i]);
    }
    const Rows<W> scores{static_cast<W*>(params_.scores), params_.scores_stride};
    for (int64_t key = keys.begin; key < keys.end; key += kPanelKeys) {
      const int64_t count = std::min(kPanelKeys, keys.end - key);
      pack_panel(batch, key, count);
      std::fill_n(totals_.first, queries * kPanelKeys, 0);
      add_heads(static_cast<const W*>(params_.weights) + (first_row * params_.heads), heads);
      for (int64_t i = 0; i < queries; ++i) std::copy_n(totals_[i], count, scores[first_row + i] + key);
    }
  }

 private:
  static constexpr int kHeight = kRegisters / 4;
  static constexpr int kVectors = 3;
  static constexpr int64_t kPanelKeys = kVectors * kLanes<W>;

  // From the first of these keys that is in any row's window, to the last.
  Range wanted(Range rows, Range keys) const {
    Range hull{keys.end, keys.begin};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Range window = params_.window(row);
      const Range part{keys.clamp(window.begin), keys.clamp(window.end)};
      if (part.size() > 0) hull = {std::min(hull.begin, part.begin), std::max(hull.end, part.end)};
    }
    return hull;
  }

  // Transposes the keys. The last one also fills the columns past `count`.
  void pack_panel(int64_t batch, int64_t first_key, int64_t count) const {
    for (int64_t column = 0; column < kPanelKeys; ++column) {
      if (column < count) widen_(params_.k, batch, first_key + column, 0, params_.width, key_);
      for (int64_t i = 0; i < params_.width; ++i) panel_.first[(i * kPanelKeys) + column] = key_[i];
    }
  }

  // A tile takes consecutive heads, even of different queries, so that few heads waste nothing.
  [[gnu::noinline]] void add_heads(const W* weights, int64_t heads) const {
    W* totals = totals_.first;
    int64_t query_end = params_.heads;
    for (int64_t first = 0; first < heads; first += kHeight) {
      std::array<std::array<Vector<W>, kVectors>, kHeight> dots{};
      const W* keys = panel_.first;
      for (int64_t i = 0; i < params_.width; ++i, keys += kPanelKeys) {
#pragma GCC unroll 8
        for (int row = 0; row < kHeight; ++row) {
          const Vector<W> feature = broadcast(heads_[std::min(first + row, heads - 1)][i]);
#pragma GCC unroll 3
          for (int v = 0; v < kVectors; ++v) {
            dots[row][v] = multiply_add(feature, load(keys + (v * kLanes<W>)), dots[row][v]);
          }
        }
      }
#pragma GCC unroll 8
      for (int row = 0; row < kHeight; ++row) {
        if (first + row == heads) return;
        if (first + row == query_end) {
          totals += kPanelKeys;
          query_end += params_.heads;
        }
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) {
          const Vector<W> relu = greater(Vector<W>{}, dots[row][v]);  // NaN stays NaN.
          W* total = totals + (v * kLanes<W>);
          store(total, multiply_add(broadcast(weights[first + row]), relu, load(total)));
        }
      }
    }
  }

  const IndexerParams params_;
  const IndexerTasks tasks_;
  decltype(&widen_head<W>) widen_;
  Workspace<W> workspace_;
  Rows<W> heads_;  // Of a block's queries.
  W* key_;
  Rows<W> panel_;   // [width, keys]
  Rows<W> totals_;  // [queries, keys]
};

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void score_blocks(ThisLevel /*level*/, const IndexerParams& params, Range tasks) {
  using namespace BACKREEL_LEVEL;
  visit_float(params.dtype, [&]<class T>() {
    const BlockScorer<Wide<T>> scorer(params, widen_head<T>);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) scorer.run(task);
  });
}

}  // namespace backreel::detail::cpu

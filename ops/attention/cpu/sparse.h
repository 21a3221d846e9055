#pragma once

#include <vector>

#include "ops/attention/cpu/decode.h"
#include "ops/attention/cpu/sparse_tasks.h"

// Sparse attention, in which each query decodes from its own list. A few keys at a time are widened into L1
// for decoding's kernels. A task holds all its scores, so the softmax needs no running max.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class W>
class SparseWorker {
 public:
  SparseWorker(const SparseTasks& tasks, RowAccess<W> access) : tasks_(tasks), access_(access) {}

  void run() {
    for (int64_t task = tasks_.numbers.begin; task < tasks_.numbers.end; ++task) {
      const int64_t number = task / tasks_.blocks();
      const int64_t first_head = task % tasks_.blocks() * tasks_.block_heads;
      list_ = params_.list(number);
      list_.first_head += first_head;
      heads_ = std::min(tasks_.block_heads, params_.heads_per_group() - first_head);
      first_row_ = (number * params_.heads_per_group()) + first_head;
      listed_ = 0;
      for (int64_t slot = 0; slot < params_.count; ++slot) {
        const int64_t key = params_.key_at(list_.first_index + slot);
        entries_[listed_] = {slot, key};
        listed_ += key >= 0 ? 1 : 0;
      }
      read_heads(params_.q, k_);
      sweep(k_, kScore, k_.by_head, p_);
      tasks_.backward == nullptr ? forward() : backward(*tasks_.backward, number);
    }
  }

 private:
  static constexpr int64_t kStep = 16;        // Keys.
  static constexpr int kScore = 0, kAdd = 1;  // In SlabKernels.

  struct Entry {
    int64_t slot, key;
  };

  // k or v, with rows of its width that are filled up with 0.
  struct Operand {
    Heads x;
    int64_t width;
    Rows<W> by_key;   // A step of keys.
    Rows<W> by_head;  // q beside k, and the result or its gradient beside v.
  };

  void forward() const {
    zero(v_.by_head, heads_);
    for (int64_t head = 0; head < heads_; ++head) {
      const SoftmaxStatistics<W> statistics = weigh_row(p_[head], listed_, {0, listed_}, params_.scale);
      inverse_sums_[head] = inverse_of(statistics.sum);
      if (params_.statistics != nullptr) statistics_of(head) = statistics;
    }
    sweep(v_, kAdd, v_.by_head, p_);
    for (int64_t head = 0; head < heads_; ++head) {
      if (inverse_sums_[head] == 0) zero(v_.by_head.from(head), 1);
      access_.write(params_.out, place_of_head(head), v_.width, v_.by_head[head], inverse_sums_[head]);
    }
  }

  void backward(const SparseAttentionBackwardParams& chunk, int64_t number) const {
    read_heads(chunk.dy, v_);
    sweep(v_, kScore, v_.by_head, ds_);
    for (int64_t head = 0; head < heads_; ++head) differentiate(head);

    zero(dq_, heads_);
    sweep(k_, kAdd, dq_, ds_);
    for (int64_t head = 0; head < heads_; ++head) {
      if (statistics_of(head).sum == 0) zero(dq_.from(head), 1);
      access_.write(chunk.dq, place_of_head(head), k_.width, dq_[head], params_.scale);
    }

    const int64_t first_pair = (number - chunk.lists.begin) * params_.count;
    for (int64_t slot = 0; slot < params_.count; ++slot) {
      chunk.destinations[first_pair + slot] = chunk.destination(list_, slot);
    }
    for (int64_t first = 0; first < listed_; first += kStep) write_terms(chunk, first_pair, first);
  }

  // Turns a head's scores into probabilities, and their gradient into that of the scaled scores.
  [[gnu::noinline]] void differentiate(int64_t head) const {
    W* const p = p_[head];
    W* const ds = ds_[head];
    const int64_t end = padded(listed_);
    const auto [max, sum] = statistics_of(head);
    // A head with no weight adds nothing, whatever its q and dy hold.
    const int64_t keys = sum == 0 ? 0 : listed_;
    if (sum == 0) {
      zero(k_.by_head.from(head), 1);
      zero(v_.by_head.from(head), 1);
    }
    std::fill(p + keys, p + end, kMasked<W>);
    std::fill(ds + keys, ds + end, W{0});

    const Weight<W> weight(params_.scale);
    Vector<W> products{};
    for (int64_t i = 0; i < end; i += kLanes<W>) {
      const Vector<W> probability = weight(load(p + i), broadcast(max)) * inverse_of(sum);
      store(p + i, probability);
      products = multiply_add(probability, load(ds + i), products);
    }
    const W delta = sum_of_lanes(products);
    for (int64_t i = 0; i < end; i += kLanes<W>) store(ds + i, load(p + i) * (load(ds + i) - delta));
  }

  // For a step of keys.
  [[gnu::noinline]] void write_terms(const SparseAttentionBackwardParams& chunk, int64_t first_pair,
                                     int64_t first) const {
    const int64_t keys = std::min(kStep, listed_ - first);
    if (chunk.dk_terms != nullptr) {
      multiply(transposed(ds_.from(0, first)), k_.by_head, keys, k_.width, heads_, dk_, {});
    }
    if (chunk.dv_terms != nullptr || chunk.folds_dv) {
      multiply(transposed(p_.from(0, first)), v_.by_head, keys, v_.width, heads_, dv_, {});
    }
    for (int64_t i = 0; i < keys; ++i) {
      const Place pair{0, first_pair + entries_[first + i].slot, 0};
      if (chunk.dv_terms != nullptr) {
        write_row<W>({chunk.dv_terms, 0, v_.width, 0}, pair, v_.width, dv_[i], 1);
      }
      if (chunk.dk_terms == nullptr) continue;
      const Heads terms{chunk.dk_terms, 0, k_.width, 0};
      if (!chunk.folds_dv) {
        write_row<W>(terms, pair, k_.width, dk_[i], params_.scale);
        continue;
      }
      std::fill(dv_[i] + v_.width, dv_[i] + padded(k_.width), W{0});
      add_row<W>(dv_[i], dk_[i], k_.width, params_.scale);
      write_row<W>(terms, pair, k_.width, dv_[i], 1);
    }
  }

  // Works out the scores from `features` and the listed rows, or adds those rows to `features` by weight.
  [[gnu::noinline]] void sweep(const Operand& operand, int kind, Rows<W> features, Rows<W> scores) const {
    const auto place_of = [&](int64_t i) { return Place{list_.batch, entries_[i].key, list_.group}; };
    const int64_t bytes = operand.width * access_.element_bytes;
    for (int64_t first = 0; first < listed_; first += kStep) {
      const int64_t keys = std::min(kStep, listed_ - first);
      for (int64_t i = first; i < first + keys; ++i) {
        const char* ahead =
            address_of(operand.x, place_of(std::min(i + kStep, listed_ - 1)), access_.element_bytes);
        for (const char* end = ahead + bytes; ahead < end;) prefetch_next<Prefetcher::kLineBytes>(ahead);
        access_.read(operand.x, place_of(i), operand.width, operand.by_key[i - first]);
      }
      const Slab slab{operand.by_key.first, operand.by_key.stride, keys, in_pairs<W>(operand.width),
                      reinterpret_cast<const char*>(operand.by_key.first)};
      for (int64_t head = 0; head < heads_; head += 4) {
        kSlabKernels<W>[kind][std::min<int64_t>(heads_ - head, 4) - 1](features.from(head), slab,
                                                                       scores.from(head, first));
      }
    }
  }

  [[gnu::noinline]] void read_heads(const Heads& x, const Operand& beside) const {
    for (int64_t head = 0; head < heads_; ++head) {
      access_.read(x, place_of_head(head), beside.width, beside.by_head[head]);
    }
  }

  Place place_of_head(int64_t head) const { return {list_.batch, list_.query, list_.first_head + head}; }

  SoftmaxStatistics<W>& statistics_of(int64_t head) const {
    return static_cast<SoftmaxStatistics<W>*>(params_.statistics)[first_row_ + head];
  }

  static void zero(Rows<W> x, int64_t rows) { std::fill(x.first, x[rows], W{0}); }

  [[gnu::noinline]] Operand take_operand(const Heads& x, int64_t width) {
    const Rows<W> rows = memory_.take_rows(kStep + tasks_.block_heads, in_pairs<W>(width));
    zero(rows, kStep + tasks_.block_heads);
    return {x, width, rows, rows.from(kStep)};
  }

  Rows<W> take_for_backward(int64_t rows, int64_t width) {
    return tasks_.backward != nullptr ? memory_.take_rows(rows, width) : Rows<W>{};
  }

  const SparseTasks& tasks_;
  const SparseAttentionParams& params_ = tasks_.params;
  RowAccess<W> access_;

  // The task.
  SparseAttentionParams::List list_{};
  int64_t heads_ = 0, first_row_ = 0, listed_ = 0;
  std::vector<Entry> entries_ = std::vector<Entry>(params_.count);  // Without the padding.

  Workspace<W> memory_;
  Operand k_ = take_operand(params_.k, params_.width);
  Operand v_ = take_operand(params_.v, params_.value_width);
  W* inverse_sums_ = memory_.take(tasks_.block_heads);
  // [heads, listed keys].
  Rows<W> p_ = memory_.take_rows(tasks_.block_heads, params_.count);
  Rows<W> ds_ = take_for_backward(tasks_.block_heads, params_.count);
  Rows<W> dq_ = take_for_backward(tasks_.block_heads, in_pairs<W>(params_.width));
  Rows<W> dk_ = take_for_backward(kStep, params_.width);
  Rows<W> dv_ = take_for_backward(kStep, std::max(params_.width, params_.value_width));
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

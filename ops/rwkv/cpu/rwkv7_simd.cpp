#include <algorithm>
#include <cstring>

#include "core/cpu/prefetcher.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/elementary.h"
#include "ops/rwkv/cpu/kernels.h"
#include "ops/rwkv/cpu/recurrence.h"

// Takes heads through the steps of recurrence.h, a token at a time.
BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {
namespace {

// A head's rows lie too far apart for the hardware prefetcher, so this fetches the one `ahead` rows on.
template <class T>
void read_row(const void* tensor, int64_t row, int64_t ahead, int64_t width, Wide<T>* to) {
  const T* from = static_cast<const T*>(tensor) + (row * width);
  for (int64_t i = 0; i < width; i += kLanes<Wide<T>>) {
    prefetch_line(reinterpret_cast<uintptr_t>(from + i) + (ahead * width * sizeof(T)));
    store(to + i, load_wide(from + i, width - i));
  }
}

template <class T>
void write_row(void* tensor, int64_t row, int64_t width, const Wide<T>* from, Wide<T> factor) {
  T* to = static_cast<T*>(tensor) + (row * width);
  for (int64_t i = 0; i < width; i += kLanes<Wide<T>>) {
    store_narrowed(to + i, load(from + i) * factor, width - i);
  }
}

template <class W>
[[gnu::flatten, gnu::noinline]] void exponentiate(W* row, int64_t width) {
  for (int64_t i = 0; i < width; ++i) row[i] = elementary::exp(row[i]);
}

// All that a worker knows of a dtype, so that one copy of it serves f16, bf16 and f32.
template <class W>
struct RowAccess {
  decltype(&read_row<W>) read;
  decltype(&write_row<W>) write;
};

template <class W>
class Worker {
 public:
  Worker(const Rwkv7Params& params, const Rwkv7BackwardParams* backward, RowAccess<W> data)
      : p_(params), backward_(backward), data_(data) {
    std::fill_n(ones_, p_.width, W{1});
  }

  [[gnu::noinline]] void run(Tasks& tasks) {
    while (const std::optional<int64_t> task = tasks.next()) {
      head_ = *task % p_.heads;
      const Range tokens = p_.sequences.range(*task / p_.heads);
      const int64_t offset = p_.state_offset(*task / p_.heads, head_);
      backward_ == nullptr ? run_forward(tokens, offset) : run_backward(tokens, offset);
    }
  }

 private:
  void run_forward(Range tokens, int64_t offset) {
    read_state(p_.initial_states, offset, state_);
    scan<true>(tokens);
    write_state(p_.final_states, offset, state_);
  }

  void run_backward(Range tokens, int64_t offset) {
    read_state(backward_->d_final_states, offset, grad_);
    for (int64_t index = divide_up(tokens.size(), kRwkvChunk) - 1; index >= 0; --index) {
      const int64_t first = tokens.begin + (index * kRwkvChunk);
      const Range chunk{first, std::min(first + kRwkvChunk, tokens.end)};
      index == 0 ? read_state(p_.initial_states, offset, state_)
                 : read_state(p_.chunk_states, p_.chunk_state_offset(first, head_), state_);
      transpose_state(state_, state_before_);
      transpose_state(grad_, grad_after_);
      scan<false>(chunk);
      scan_back(chunk);
      sum_over_values(chunk.size());
      write_gradients(chunk);
    }
    write_state(backward_->d_initial_states, offset, grad_);
  }

  // Advances state_. Without y, it leaves every token's rows in their slots.
  template <bool WithY>
  void scan(Range tokens) {
    if (tokens.size() == 0) return;
    read_token(tokens.begin, 0);
    // A step that changes nothing gives the first u.
    advance<false>(state_, p_.width, columns_,
                   {ones_, zeros_, zeros_, zeros_, zeros_, zeros_, a_[0], y_, u_[0]});
    for (int64_t token = tokens.begin, t = 0; token < tokens.end; ++token) {
      const int64_t next = t + 1 == slots_ ? 0 : t + 1;
      if (token + 1 < tokens.end) read_token(token + 1, next);
      advance<WithY>(state_, p_.width, columns_,
                     {decay_[t], b_[t], u_[t], k_[t], v_[t], r_[t], a_[next], y_, u_[next]});
      t = next;
      if constexpr (WithY) {
        data_.write(p_.y, row_of(token), p_.value_width, y_, scale_);
        if (p_.chunk_states != nullptr && token + 1 < tokens.end &&
            (token + 1 - tokens.begin) % kRwkvChunk == 0) {
          write_state(p_.chunk_states, p_.chunk_state_offset(token + 1, head_), state_);
        }
      }
    }
  }

  // Takes grad_ back to before the chunk, writes dv, and leaves dy and du in their slots.
  void scan_back(Range chunk) {
    // What the later token does to the gradient. The last has none in this chunk.
    struct {
      const W *decay, *a, *du;
    } later{ones_, zeros_, zeros_};
    for (int64_t t = chunk.size() - 1; t >= 0; --t) {
      data_.read(backward_->dy, row_of(chunk.begin + t), -kPrefetchTokens * p_.heads, p_.value_width, dy_[t]);
      for (int64_t i = 0; i < p_.value_width; i += kLanes<W>) store(dy_[t] + i, load(dy_[t] + i) * scale_);
      advance<true>(grad_, p_.width, columns_,
                    {later.decay, later.a, later.du, r_[t], dy_[t], k_[t], b_[t], y_, du_[t]});
      data_.write(backward_->grads.v, row_of(chunk.begin + t), p_.value_width, y_, 1);
      later = {decay_[t], a_[t], du_[t]};
    }
    advance<false>(grad_, p_.width, columns_,
                   {later.decay, later.a, later.du, zeros_, zeros_, zeros_, zeros_, y_, y_});
  }

  // Replaces r, decay, k, a and b in their slots by the gradients of r, w, k, a and b.
  void sum_over_values(int64_t tokens) {
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      for (int64_t t = 0; t < tokens; ++t) {
        TileColumns<W>& x = tile_columns_[(tile * tokens) + t];
        const auto copy = [&](Rows<W> from, auto& to) {
          std::memcpy(&to, from[t] + (tile * kTileColumns), sizeof to);
        };
        copy(u_, x.u);
        copy(v_, x.v);
        copy(du_, x.du);
        copy(dy_, x.dy);
      }
    }
    for (int64_t row = 0; row < p_.width; row += kLanes<W>) {
      for (int64_t t = 0; t < tokens; ++t) {
        TileRows<W>& x = tile_rows_[t];
        const auto copy = [&](Rows<W> from, auto& to, auto& sum) {
          std::memcpy(&to, from[t] + row, sizeof to);
          sum = {};
        };
        copy(decay_, x.decay, x.d_decay);
        copy(b_, x.b, x.db);
        copy(k_, x.k, x.dk);
        copy(a_, x.a, x.da);
        copy(r_, x.r, x.dr);
      }
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        sum_tile(state_before_.from(tile * kTileColumns, row), grad_after_.from(tile * kTileColumns, row),
                 tokens, tile_rows_, tile_columns_ + (tile * tokens), history_);
      }
      for (int64_t t = 0; t < tokens; ++t) {
        const TileRows<W>& x = tile_rows_[t];
        store(decay_[t] + row, load(x.decay.data()) * load(x.d_decay.data()));
        store(b_[t] + row, load(x.db.data()));
        store(k_[t] + row, load(x.dk.data()));
        store(a_[t] + row, load(x.da.data()));
        store(r_[t] + row, load(x.dr.data()));
      }
    }
  }

  int64_t row_of(int64_t token) const { return (token * p_.heads) + head_; }

  [[gnu::noinline]] void read_token(int64_t token, int64_t slot) const {
    const int64_t row = row_of(token);
    const int64_t ahead = kPrefetchTokens * p_.heads;
    log_decay_.read(p_.in.w, row, ahead, p_.width, decay_[slot]);
    data_.read(p_.in.r, row, ahead, p_.width, r_[slot]);
    data_.read(p_.in.k, row, ahead, p_.width, k_[slot]);
    data_.read(p_.in.v, row, ahead, p_.value_width, v_[slot]);
    data_.read(p_.in.a, row, ahead, p_.width, a_[slot]);
    data_.read(p_.in.b, row, ahead, p_.width, b_[slot]);
    exponentiate(decay_[slot], p_.width);
  }

  void write_gradients(Range chunk) const {
    const Rwkv7Tensors& grads = backward_->grads;
    for (int64_t t = 0; t < chunk.size(); ++t) {
      const int64_t row = row_of(chunk.begin + t);
      log_decay_.write(grads.w, row, p_.width, decay_[t], 1);
      data_.write(grads.r, row, p_.width, r_[t], 1);
      data_.write(grads.k, row, p_.width, k_[t], 1);
      data_.write(grads.a, row, p_.width, a_[t], 1);
      data_.write(grads.b, row, p_.width, b_[t], 1);
    }
  }

  // Null stands for zeros. The padding is cleared too, since the last head may have left NaN there.
  [[gnu::noinline]] void read_state(const void* states, int64_t offset, Rows<W> to) const {
    const int64_t width = states == nullptr ? 0 : p_.value_width;
    for (int64_t row = 0; row < p_.width; ++row) {
      if (width > 0) std::copy_n(static_cast<const W*>(states) + offset + (row * width), width, to[row]);
      std::fill(to[row] + width, to[row] + columns_, W{0});
    }
  }

  [[gnu::noinline]] void write_state(void* states, int64_t offset, Rows<W> from) const {
    for (int64_t row = 0; row < p_.width; ++row) {
      std::copy_n(from[row], p_.value_width, static_cast<W*>(states) + offset + (row * p_.value_width));
    }
  }

  [[gnu::noinline]] void transpose_state(Rows<W> from, Rows<W> to) const {
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t row = 0; row < p_.width; ++row) to[column][row] = from[row][column];
    }
  }

  // Zeroed, since the padding of a row joins the sums over V.
  [[gnu::noinline]] Rows<W> take_rows(int64_t rows, int64_t width) {
    const Rows<W> taken = workspace_.take_rows(rows, width);
    std::fill(taken[0], taken[rows], W{0});
    return taken;
  }

  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(workspace_.take(count * sizeof(T) / sizeof(W)));
  }

  static constexpr int64_t kPrefetchTokens = 4;
  static constexpr int64_t kColumnStep = std::max<int64_t>(kLanes<W> * kStripVectors, kTileColumns);

  const Rwkv7Params& p_;
  const Rwkv7BackwardParams* backward_;
  RowAccess<W> data_;
  RowAccess<W> log_decay_ = p_.w_dtype == p_.dtype ? data_ : RowAccess<W>{read_row<W>, write_row<W>};
  W scale_ = static_cast<W>(p_.scale);
  int64_t head_ = 0;
  int64_t columns_ = round_up(p_.value_width, kColumnStep);
  int64_t tiles_ = divide_up(p_.value_width, kTileColumns);
  // Backward holds a chunk's tokens, and forward only the present one. One more slot is for the next token.
  int64_t held_ = backward_ == nullptr ? 0 : std::min<int64_t>(p_.sequences.tokens, kRwkvChunk);
  int64_t slots_ = std::max<int64_t>(held_, 1) + 1;

  Workspace<W> workspace_;
  W* ones_ = workspace_.take(p_.width);
  W* zeros_ = take_rows(1, std::max(p_.width, columns_)).first;
  W* y_ = workspace_.take(columns_);  // Or dv.
  Rows<W> state_ = workspace_.take_rows(p_.width, columns_);
  Rows<W> r_ = take_rows(slots_, p_.width), decay_ = take_rows(slots_, p_.width),
          k_ = take_rows(slots_, p_.width), a_ = take_rows(slots_, p_.width),
          b_ = take_rows(slots_, p_.width);
  Rows<W> v_ = take_rows(slots_, columns_), u_ = take_rows(slots_, columns_);

  // For backward alone.
  Rows<W> dy_ = take_rows(held_, columns_), du_ = take_rows(held_, columns_);
  Rows<W> grad_ = workspace_.take_rows(backward_ == nullptr ? 0 : p_.width, columns_);
  Rows<W> state_before_ = take_rows(held_ > 0 ? columns_ : 0, p_.width),
          grad_after_ = take_rows(held_ > 0 ? columns_ : 0, p_.width);
  TileRows<W>* tile_rows_ = take<TileRows<W>>(held_);
  TileColumns<W>* tile_columns_ = take<TileColumns<W>>(tiles_ * held_);
  TileState<W>* history_ = take<TileState<W>>(held_);
};

}  // namespace
}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

namespace backreel::detail::cpu {

void run_rwkv7_heads(ThisLevel /*level*/, const Rwkv7Params& params, const Rwkv7BackwardParams* backward,
                     Tasks& tasks) {
  using namespace BACKREEL_LEVEL;
  visit_float(params.dtype,
              [&]<class T>() { Worker<Wide<T>>(params, backward, {read_row<T>, write_row<T>}).run(tasks); });
}

}  // namespace backreel::detail::cpu

// A chunked kernel never forms most states. It sums over the state before the chunk and the chunk's updates,
// each of them rounded, so its error follows those terms even where they cancel. Here each element of the
// state has the sum of its recent terms' squares beside it, and a result's scale is the L2 norm of its terms
// with those in place of the state.
#include "tools/check/rwkv7_scales.h"

#include <backreel/elementwise.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/cpu/parallel.h"

namespace checker {
namespace {

using std::int64_t;
using Row = std::vector<double>;

// Terms fade over about a chunk, wherever a kernel cuts its own. Otherwise scales would grow with the length.
constexpr int64_t kChunk = 64;
constexpr double kFade = 1 - (1.0 / kChunk);

// Where keys are alike, the chunk's triangular solve amplifies the roundings.
constexpr double kMargin = 2;

double square(double x) { return x * x; }

// A state or its gradient, [K, V].
struct State {
  Row values, squares;
};

// One head of one sequence. It writes the squares of its scales.
class Head {
 public:
  Head(const Rwkv7Inputs& in, const Rwkv7Scales& out, int64_t sequence, int64_t head)
      : in_(in), out_(out), sequence_(sequence), head_(head), keys_(in.r.size(3)), values_(in.v.size(3)) {}

  void run() const {
    const int64_t start = in_.starts[sequence_];
    const int64_t end = in_.starts[sequence_ + 1];
    const bool has_backward = in_.dy.defined();
    std::vector<State> checkpoints;
    State state = load(in_.state);
    for (int64_t t = start; t < end; ++t) {
      if (has_backward && (t - start) % kChunk == 0) checkpoints.push_back(state);
      advance(state, t);
      add_column_sums(state, at(in_.r, t), square(in_.scale), at(out_.y, t));
    }
    std::ranges::copy(state.squares, matrix_in(out_.state_out));

    State gradient = load(in_.dstate_out);
    Row later_terms(keys_);
    for (; !checkpoints.empty(); checkpoints.pop_back()) {
      const int64_t first = start + ((std::ssize(checkpoints) - 1) * kChunk);
      std::vector states{checkpoints.back()};
      for (int64_t t = first; t < std::min(first + kChunk, end); ++t) {
        advance(states.emplace_back(states.back()), t);
      }
      for (int64_t i = std::ssize(states) - 2; i >= 0; --i) {
        step_back(states[i], states[i + 1], gradient, first + i);
        allow_for_cumulative_decay(later_terms, first + i);
      }
    }
    std::ranges::copy(gradient.squares, matrix_in(out_.dstate));
  }

 private:
  double* at(const Tensor& x, int64_t t) const {
    return x.data<double>() + (((t * x.size(2)) + head_) * x.size(3));
  }
  double* matrix_in(const Tensor& states) const {
    return states.data<double>() + (((sequence_ * states.size(1)) + head_) * keys_ * values_);
  }

  State load(const Tensor& states) const {
    State state{Row(keys_ * values_), Row(keys_ * values_)};
    if (states.defined()) std::copy_n(matrix_in(states), keys_ * values_, state.values.begin());
    std::ranges::transform(state.values, state.squares.begin(), square);
    return state;
  }

  // Adds the squared terms of x^T state, times `factor`.
  void add_column_sums(const State& state, const double* x, double factor, double* sums) const {
    for (int64_t i = 0; i < keys_; ++i) {
      const double weight = factor * square(x[i]);
      for (int64_t j = 0; j < values_; ++j) sums[j] += weight * state.squares[(i * values_) + j];
    }
  }

  // x^T state. Its squares come from the state's values alone, or they would feed on themselves and grow.
  State project(const State& state, const double* x) const {
    State row{Row(values_), Row(values_)};
    for (int64_t i = 0; i < keys_; ++i) {
      for (int64_t j = 0; j < values_; ++j) {
        const double term = x[i] * state.values[(i * values_) + j];
        row.values[j] += term;
        row.squares[j] += square(term);
      }
    }
    for (int64_t j = 0; j < values_; ++j) row.squares[j] = std::max(row.squares[j], square(row.values[j]));
    return row;
  }

  State row_of(const double* x, double factor) const {
    State row{Row(values_), Row(values_)};
    for (int64_t j = 0; j < values_; ++j) row.squares[j] = square(row.values[j] = factor * x[j]);
    return row;
  }

  // state = diag(exp(w)) state + x row, with no decay if `w` is null.
  void update(State& state, const double* w, const double* x, const State& row) const {
    for (int64_t i = 0; i < keys_; ++i) {
      const double decay = w == nullptr ? 1 : std::exp(w[i]);
      const double kept = w == nullptr ? 1 : kFade * square(decay);
      for (int64_t j = 0; j < values_; ++j) {
        double& value = state.values[(i * values_) + j];
        double& squares = state.squares[(i * values_) + j];
        value = (decay * value) + (x[i] * row.values[j]);
        squares = std::max((kept * squares) + (square(x[i]) * row.squares[j]), square(value));
      }
    }
  }

  void advance(State& state, int64_t t) const {
    update(state, at(in_.w, t), at(in_.b, t), project(state, at(in_.a, t)));
    update(state, nullptr, at(in_.k, t), row_of(at(in_.v, t), 1));
  }

  // Takes the gradient from the state after token t to the one before it.
  void step_back(const State& before, const State& after, State& gradient, int64_t t) const {
    const State dy = row_of(at(in_.dy, t), in_.scale);
    const State v = row_of(at(in_.v, t), 1);
    update(gradient, nullptr, at(in_.r, t), dy);
    Row of_u(values_);  // u is a^T S.
    Row of_du(values_);
    add_column_sums(before, at(in_.a, t), 1, of_u.data());
    add_column_sums(gradient, at(in_.b, t), 1, of_du.data());
    add_column_sums(gradient, at(in_.k, t), 1, at(out_.dv, t));
    const auto row_sums = [&](const Tensor& out, const State& state, const double* squares, int64_t stride) {
      double* sums = at(out, t);
      for (int64_t i = 0; i < keys_; ++i) {
        sums[i] = std::inner_product(squares + (i * stride), squares + (i * stride) + values_,
                                     state.squares.data() + (i * values_), 0.0);
      }
    };
    row_sums(out_.dr, after, dy.squares.data(), 0);
    row_sums(out_.dk, gradient, v.squares.data(), 0);
    row_sums(out_.da, before, of_du.data(), 0);
    row_sums(out_.db, gradient, of_u.data(), 0);
    row_sums(out_.dw, gradient, before.squares.data(), values_);
    const double* w = at(in_.w, t);
    double* dw = at(out_.dw, t);
    for (int64_t i = 0; i < keys_; ++i) dw[i] *= std::exp(2 * w[i]);
    update(gradient, w, at(in_.a, t), project(gradient, at(in_.b, t)));
  }

  // A chunked kernel may get dw as the sum of r dr + a da - k dk - b db over the rest of the chunk, in which
  // nearly all cancels. So do most of its terms' errors, which therefore get no margin.
  void allow_for_cumulative_decay(Row& later_terms, int64_t t) const {
    for (double& sum : later_terms) sum *= kFade;
    for (const auto& [x, dx] :
         {std::pair{&in_.r, &out_.dr}, {&in_.k, &out_.dk}, {&in_.a, &out_.da}, {&in_.b, &out_.db}}) {
      const double* values = at(*x, t);
      const double* squares = at(*dx, t);
      for (int64_t i = 0; i < keys_; ++i) later_terms[i] += square(values[i]) * squares[i];
    }
    double* dw = at(out_.dw, t);
    for (int64_t i = 0; i < keys_; ++i) dw[i] += later_terms[i] / square(kMargin);
  }

  const Rwkv7Inputs& in_;
  const Rwkv7Scales& out_;
  int64_t sequence_, head_, keys_, values_;
};

}  // namespace

Rwkv7Scales rwkv7_scales(const Rwkv7Inputs& in) {
  const int64_t heads = in.r.size(2);
  const int64_t sequences = std::ssize(in.starts) - 1;
  const auto zeros = [](const br::Shape& shape) { return br::zeros(shape, {.dtype = br::f64}); };
  const br::Shape states{sequences, heads, in.r.size(3), in.v.size(3)};
  const br::Shape& keys = in.r.shape();
  const br::Shape& values = in.v.shape();
  Rwkv7Scales out{zeros(values), zeros(states), zeros(keys), zeros(keys),  zeros(keys),
                  zeros(values), zeros(keys),   zeros(keys), zeros(states)};
  br::detail::cpu::parallel_for(
      sequences * heads, 1, [&](int64_t i, int64_t /*end*/) { Head(in, out, i / heads, i % heads).run(); });
  auto& [y, state_out, dr, dw, dk, dv, da, db, dstate] = out;
  for (Tensor* squares : {&y, &state_out, &dr, &dw, &dk, &dv, &da, &db, &dstate}) {
    *squares = kMargin * br::sqrt(*squares);
  }
  return out;
}

}  // namespace checker

#include "tests/stress/program_builder.h"

// Ops that depend on the order of tokens, as steps of random programs.
namespace backreel::testing {
namespace {

struct Sequences {
  Value x;
  Tensor boundaries;  // Undefined unless they are packed.
  int64_t count;
};

Sequences any_sequences(ProgramBuilder& b) {
  if (any_bool()) {
    const Value x = b.of_rank(3, 3);
    return {x, {}, x.size(0)};
  }
  const Value tokens = b.of_rank(2, 2);
  const int64_t count = any_between(1, 3);
  return {STEP(tokens.unsqueeze(0), tokens), tensor(any_boundaries(tokens.size(0), count)), count};
}

void draw_token_shift(ProgramBuilder& b) {
  const auto [x, boundaries, count] = any_sequences(b);
  STEP(token_shift(x, boundaries), x, boundaries);
}

Tensors both(const Shifted& shifted) { return {shifted.y, shifted.cache}; }

void draw_token_shift_cached(ProgramBuilder& b) {
  const auto [x, boundaries, count] = any_sequences(b);
  if (any_between(0, 3) == 0) {
    STEP(both(token_shift_cached(x, {.cu_seqlens = boundaries})), x, boundaries);
    return;
  }
  const Value cache = b.of_shape(any_bool() ? Shape{count, x.size(2)} : Shape{count, 1, x.size(2)});
  STEP(both(token_shift_cached(x, {.cu_seqlens = boundaries, .cache = cache})), x, boundaries, cache);
}

void draw_token_mix(ProgramBuilder& b) {
  const auto [x, boundaries, count] = any_sequences(b);
  const Value mu = b.of_shape({x.size(2)});
  STEP(token_mix(x, mu, boundaries), x, mu, boundaries);
}

Tensors all_of(Mixes mixes) {
  mixes.y.push_back(mixes.cache);
  return mixes.y;
}

void draw_token_mixes(ProgramBuilder& b) {
  const auto [x, boundaries, count] = any_sequences(b);
  const Value mu = b.of_shape({any_between(1, 7), x.size(2)});
  const std::optional<Value> cache = b.maybe_of_shape({count, x.size(2)});
  STEP(all_of(token_mixes(x, mu, {boundaries, cache})), x, mu, boundaries, cache);
}

// [B, T, H, D]. A reshaped value alone would seldom have a width that tensor cores take.
Value any_heads(ProgramBuilder& b) {
  if (any_bool()) return b.of_rank(4, 4);
  return b.of_shape({any_between(1, 2), b.any_size(), any_between(1, 4), b.any_size()});
}

void draw_rope(ProgramBuilder& b) {
  const Value x = any_heads(b);
  const Tensor positions = randint(-3, 6, any_bool() ? Shape{x.size(1)} : Shape{x.size(0), x.size(1)});
  const bool interleaved = any_bool();
  const std::optional<Value> frequencies = b.maybe_of_shape({any_between(x.size(3) / 4, x.size(3) / 2)});
  require(frequencies || x.size(3) % 2 == 0);
  STEP(rope(x, positions, {50, interleaved, frequencies}), x, positions, interleaved, frequencies);
}

Tensors all_of(const Rwkv7Inputs& x) { return {x.w, x.k, x.v, x.a, x.b}; }

void draw_rwkv7_inputs(ProgramBuilder& b) {
  const Value w = any_heads(b);
  const Shape by_head{w.size(2), w.size(3)};
  // The removal key has no derivative at zero.
  const Value k = b.positive(b.of_shape(w.shape()));
  const Value k_k = b.positive(b.of_shape(by_head));
  const Value k_a = b.of_shape(by_head);
  const Value v = b.of_shape(w.shape());
  const Value rate = b.of_shape(w.shape());
  const std::optional<Value> first = b.maybe_of_shape(w.shape());
  const std::optional<Value> share = first ? std::optional(b.of_shape(w.shape())) : std::nullopt;
  STEP(all_of(rwkv7_inputs({w, k, v, rate, first, share}, k_k, k_a)), w, k, v, rate, first, share, k_k, k_a);
}

void draw_rwkv7_output(ProgramBuilder& b) {
  const Value y = any_heads(b);
  const auto data = [&] { return b.of_shape(y.shape()); };
  const auto weight = [&] { return b.of_shape({y.size(2), y.size(3)}); };
  const auto [r, k, v, gate] = std::array{data(), data(), data(), data()};
  const auto [gain, bias, r_k] = std::array{weight(), weight(), weight()};
  STEP(rwkv7_output(y, r, k, v, gate, {gain, bias, r_k}, 0.1), y, r, k, v, gate, gain, bias, r_k);
}

Value any_keys(ProgramBuilder& b, const Value& q, int64_t keys) {
  const int64_t groups = q.size(2) == 0 ? 0 : any_factoring(q.size(2), 2)[0];
  return b.of_shape({q.size(0), keys, groups, q.size(3)});
}

Value any_values(ProgramBuilder& b, const Value& k) {
  return b.of_shape(any_bool() ? k.shape() : resized(k.shape(), 3, b.any_size()));
}

std::optional<double> any_scale() {
  return any_of(std::array<std::optional<double>, 5>{std::nullopt, std::nullopt, 0.2, -0.3, 0});
}

enum class Lengths { whole, packed, cached };

void draw_attention(ProgramBuilder& b, Lengths kind) {
  Value q = any_heads(b);
  if (kind == Lengths::packed) {
    const Shape row{1, q.size(0) * q.size(1), q.size(2), q.size(3)};
    q = STEP(q.reshape(row), q, row);
  }
  const int64_t keys = kind == Lengths::packed || any_bool() ? q.size(1) : b.any_size();
  require(q.numel() * keys <= 1'000'000);
  const Value k = any_keys(b, q, keys);
  const Value v = any_values(b, k);
  const bool causal = any_bool();
  const std::optional<double> scale = any_scale();
  const int64_t window = causal && any_bool() ? any_between(1, keys + 1) : 0;
  const Tensor boundaries =
      kind == Lengths::packed ? tensor(any_boundaries(keys, any_between(1, 3))) : Tensor{};
  const Tensor lengths = kind == Lengths::cached ? any_indices(keys + 1, {q.size(0)}) : Tensor{};
  STEP(attention(q, k, v, {causal, scale, window, boundaries, lengths}), q, k, v, causal, scale, window,
       boundaries, lengths);
}

void draw_sparse_attention(ProgramBuilder& b) {
  const Value q = any_heads(b);
  const int64_t count = b.any_size();
  require(q.numel() * count <= 1'000'000);
  const Value k = any_keys(b, q, b.any_size());
  const int64_t width = any_between(k.size(3) / 2, k.size(3));
  const Value v = any_bool() ? STEP(k.slice(3, 0, width), k, width) : any_values(b, k);
  const Tensor indices = randint(-1, k.size(1), {q.size(0), q.size(1), any_bool() ? k.size(2) : 1, count});
  const std::optional<double> scale = any_scale();
  STEP(sparse_attention(q, k, v, indices, {scale}), q, k, v, indices, scale);
}

void draw_indexer_scores(ProgramBuilder& b) {
  const Value q = any_heads(b);
  const Value k = b.of_shape({q.size(0), b.any_size(), q.size(3)});
  const Value weights = b.of_shape({q.size(0), q.size(1), q.size(2)});
  // Among more dot products, one would lie so near 0 that rounding could take it across the kink.
  require(weights.numel() * k.size(1) <= 5'000);
  STEP(indexer_scores(q, k, weights).to(q.dtype()), q, k, weights);
}

// Makes the decay and the removal weak enough that the state stays bounded, and keeps the program's dtype.
Tensors bounded_rwkv7(const Tensors& in, const Tensor& boundaries, const Tensor& state, double scale) {
  const DType dtype = in[0].dtype();
  const Tensor wide = state.defined() ? state.to(dtype == f64 ? f64 : f32) : state;
  const auto width = static_cast<double>(in[0].size(3));
  const Rwkv7 out = rwkv7(in[0], sin(in[1]) - 1.2, in[2], in[3], sin(in[4]), sin(in[5]) / (width + 1),
                          {boundaries, wide, scale});
  return {out.y, out.state.to(dtype)};
}

void draw_rwkv7(ProgramBuilder& b) {
  const Value r = any_heads(b);
  const Value w = b.of_shape(r.shape());
  const Value k = b.of_shape(r.shape());
  const Value v = b.of_shape(any_bool() ? r.shape() : resized(r.shape(), 3, b.any_size()));
  const Value a = b.of_shape(r.shape());
  const Value beta = b.of_shape(r.shape());
  const bool is_packed = r.size(0) == 1 && any_bool();
  const int64_t count = is_packed ? any_between(1, 3) : r.size(0);
  const Tensor boundaries = is_packed ? tensor(any_boundaries(r.size(1), count)) : Tensor{};
  const std::optional<Value> state = b.maybe_of_shape({count, r.size(2), r.size(3), v.size(3)});
  const double scale = any_of(std::array{1.0, -0.3});
  STEP(bounded_rwkv7({r, w, k, v, a, beta}, boundaries, state, scale), r, w, k, v, a, beta, boundaries, state,
       scale);
}

}  // namespace

StepKinds sequence_steps() {
  return {{"token_shift", draw_token_shift},
          {"token_shift_cached", draw_token_shift_cached},
          {"token_mix", draw_token_mix},
          {"token_mixes", draw_token_mixes},
          {"rwkv7_inputs", draw_rwkv7_inputs},
          {"rwkv7_output", draw_rwkv7_output},
          {"rope", draw_rope},
          {"rwkv7", draw_rwkv7},
          {"attention", [](ProgramBuilder& b) { draw_attention(b, Lengths::whole); }},
          {"packed attention", [](ProgramBuilder& b) { draw_attention(b, Lengths::packed); }},
          {"cached attention", [](ProgramBuilder& b) { draw_attention(b, Lengths::cached); }},
          {"sparse_attention", draw_sparse_attention},
          {"indexer_scores", draw_indexer_scores}};
}

}  // namespace backreel::testing

#include <algorithm>

#include "tests/stress/program_builder.h"

// Reductions, indexing, GEMMs and layers, as steps of random programs. To add an op, write a function that
// draws its arguments and list it at the end.
namespace backreel::testing {
namespace {

void draw_sum(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keep = any_bool();
  any_bool() ? STEP(sum(x, axis, keep), x, axis, keep) : STEP(sum(x), x);
}

void draw_mean(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keep = any_bool();
  require(x.size(axis) > 0);
  x.numel() == 0 || any_bool() ? STEP(mean(x, axis, keep), x, axis, keep) : STEP(mean(x), x);
}

void draw_extreme(ProgramBuilder& b) {
  const Value x = b.any();
  require(x.numel() > 0);
  any_bool() ? STEP(max(x), x) : STEP(min(x), x);
}

void draw_extremes_along_axis(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keep = any_bool();
  require(x.size(axis) > 0);
  any_bool() ? STEP(max(x, axis, keep).values, x, axis, keep)
             : STEP(min(x, axis, keep).values, x, axis, keep);
}

void draw_cat(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const Value y = b.of_shape(resized(x.shape(), axis, b.any_size()));
  any_bool() ? STEP(cat({x, y}, axis), x, y, axis) : STEP(cat({y, x, y}, axis), x, y, axis);
}

void draw_stack(ProgramBuilder& b) {
  const Value x = b.any();
  const Value y = b.of_shape(x.shape());
  const int axis = any_axis(x.dim() + 1);
  STEP(stack({x, y}, axis), x, y, axis);
}

void draw_index_select(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const Tensor index = any_indices(x.size(axis), {b.any_size()});
  STEP(index_select(x, axis, index), x, axis, index);
}

void draw_index_add(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const Tensor index = any_indices(x.size(axis), {b.any_size()});
  const Value source = b.of_shape(resized(x.shape(), axis, index.numel()));
  STEP(index_add(x, axis, index, source), x, axis, index, source);
}

void draw_gather(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  Shape covered;
  for (const int64_t size : x.shape()) covered.push_back(size > 1 && any_bool() ? size - 1 : size);
  const Tensor index = any_indices(x.size(axis), resized(covered, axis, b.any_size()));
  STEP(gather(x, axis, index), x, axis, index);
}

void draw_embedding(ProgramBuilder& b) {
  const Value table = b.of_rank(2, 2);
  const Tensor ids = any_indices(table.size(0), any_narrowing({2, b.any_size()}));
  STEP(embedding(ids, table), ids, table);
}

void draw_matmul(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  Shape shape;
  if (any_bool()) shape.push_back(x.dim() > 2 && x.size(-3) != 1 ? x.size(-3) : b.any_size());
  shape.push_back(x.size(-1));
  if (shape.size() > 1 || any_between(0, 3) > 0) shape.push_back(b.any_size());
  const Value y = b.of_shape(shape);
  STEP(matmul(x, y), x, y);
}

void draw_addmm(ProgramBuilder& b) {
  const Value x = b.of_rank(2);
  const Value y = b.of_shape({x.size(-1), b.any_size()});
  const Value addend = b.of_shape(any_narrowing(resized(x.shape(), -1, y.size(1))));
  STEP(addmm(addend, x, y), addend, x, y);
}

void draw_softmax(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(softmax(x, axis), x, axis);
}

void draw_log_softmax(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(log_softmax(x, axis), x, axis);
}

void draw_logsumexp(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keepdim = any_bool();
  require(x.size(axis) > 0);
  STEP(logsumexp(x, axis, keepdim), x, axis, keepdim);
}

void draw_cumsum(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(cumsum(x, axis), x, axis);
}

void draw_rms_norm(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const Value gain = b.of_shape({x.size(-1)});
  // With the default eps, a row of zeros would magnify rounding 300 times.
  STEP(rms_norm(x, gain, 0.1), x, gain);
}

void draw_cross_entropy(ProgramBuilder& b) {
  const Value logits = b.of_rank(2, 2);
  require(logits.numel() > 0);
  const Tensor targets = any_indices(logits.size(1), {logits.size(0)});
  targets.slice(0, 1, any_between(1, 2)).fill_(-100);
  const auto reduction = static_cast<int>(any_between(0, 2));
  STEP(cross_entropy(logits, targets, {Reduction(reduction)}).to(logits.dtype()), logits, targets, reduction);
}

void draw_mse_loss(ProgramBuilder& b) {
  const Value x = b.any();
  require(x.numel() > 0);
  const Value y = b.of_shape(x.shape());
  STEP(mse_loss(x, y).to(x.dtype()), x, y);
}

void draw_gmm(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Tensor sizes = tensor(sizes_between(any_boundaries(x.size(0), any_between(1, 4))));
  const bool trans_b = any_bool();
  const int64_t width = b.any_size();
  const Value y = b.of_shape({sizes.numel(), trans_b ? width : x.size(1), trans_b ? x.size(1) : width});
  const Activation activation =
      any_of(std::array{Activation::none, Activation::relu, Activation::squared_relu});
  STEP(gmm(x, y, sizes, {.trans_b = trans_b, .activation = activation}), x, y, sizes, trans_b, activation);
}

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

void draw_topk(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const int64_t k = std::min(x.size(axis), any_between(0, 9));
  const bool largest = any_bool();
  const bool sorted = any_bool();
  // In order of index, it shows in the values which of two tied scores was taken.
  const Value scores = sorted ? x : b.without_ties(x);
  STEP(topk(scores, k, {axis, largest, sorted}).values, scores, k, axis, largest, sorted);
}

// Sorted. Two or more rows have both of the ids 0 and 2.
Tensor any_batch_ids(int64_t rows) {
  return (arange(rows) >= any_between(1, std::max<int64_t>(rows - 1, 1))).to(i64) * 2;
}

void draw_nearest(ProgramBuilder& b) {
  const Value x = b.of_rank(1, 2);
  const Value y = b.of_shape(resized(x.shape(), 0, std::max<int64_t>(b.any_size(), 2)));
  const bool is_batched = any_bool();
  const Tensor x_ids = is_batched ? any_batch_ids(x.size(0)) : Tensor{};
  const Tensor y_ids = is_batched ? any_batch_ids(y.size(0)) : Tensor{};
  STEP(nearest_with_distances(x, y, x_ids, y_ids).squared_distances.to(x.dtype()), x, y, x_ids, y_ids);
}

void draw_dispatch(ProgramBuilder& b) {
  const Value x = b.of_rank(2, 2);
  const Tensor experts = any_indices(3, {x.size(0), any_between(1, 2)});
  STEP(Routing(experts, 3).dispatch(x), experts, x);
}

void draw_combine(ProgramBuilder& b) {
  const Value rows = b.of_rank(2, 2);
  const Tensor experts = any_indices(3, any_factoring(rows.size(0), 2));
  const Value weights = b.of_shape(experts.shape());
  if (any_bool()) {
    STEP(Routing(experts, 3).combine(rows, weights), experts, rows, weights);
    return;
  }
  const Value residual = b.of_shape({experts.size(0), rows.size(1)});
  STEP(Routing(experts, 3).combine(rows, weights, residual), experts, rows, weights, residual);
}

Tensor mixture_of_experts(const Tensor& tokens, const Tensor& scores, const Tensor& experts) {
  const TopK chosen = topk(scores, 2);
  const Routing routing(chosen.indices, experts.size(0));
  const Tensor answers = gmm(routing.dispatch(tokens), experts, routing.batch_sizes());
  return routing.combine(answers, softmax(chosen.values, -1));
}

void draw_mixture_of_experts(ProgramBuilder& b) {
  const Value tokens = b.of_rank(2, 2);
  const Value scores = b.without_ties(b.of_shape({tokens.size(0), 3}));
  const Value experts = b.of_shape({3, tokens.size(1), b.any_size()});
  STEP(mixture_of_experts(tokens, scores, experts), tokens, scores, experts);
}

}  // namespace

StepKinds op_steps() {
  return {{"sum", draw_sum},
          {"mean", draw_mean},
          {"max or min", draw_extreme},
          {"max or min along an axis", draw_extremes_along_axis},
          {"cat", draw_cat},
          {"stack", draw_stack},
          {"index_select", draw_index_select},
          {"index_add", draw_index_add},
          {"gather", draw_gather},
          {"embedding", draw_embedding},
          {"matmul", draw_matmul},
          {"addmm", draw_addmm},
          {"softmax", draw_softmax},
          {"log_softmax", draw_log_softmax},
          {"logsumexp", draw_logsumexp},
          {"cumsum", draw_cumsum},
          {"rms_norm", draw_rms_norm},
          {"cross_entropy", draw_cross_entropy},
          {"mse_loss", draw_mse_loss},
          {"gmm", draw_gmm},
          {"token_shift", draw_token_shift},
          {"token_shift_cached", draw_token_shift_cached},
          {"token_mix", draw_token_mix},
          {"topk", draw_topk},
          {"nearest_with_distances", draw_nearest},
          {"dispatch", draw_dispatch},
          {"combine", draw_combine},
          {"mixture of experts", draw_mixture_of_experts}};
}

}  // namespace backreel::testing

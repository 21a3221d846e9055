#include <algorithm>

#include "tests/stress/program_builder.h"

// Ops that reduce or rank the elements along an axis, as steps of random programs.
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

void draw_shared_extremes(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keep = any_bool();
  require(x.size(axis) > 0);
  any_bool() ? STEP(amax(x, axis, keep), x, axis, keep) : STEP(amin(x, axis, keep), x, axis, keep);
}

void draw_logsumexp(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keepdim = any_bool();
  require(x.size(axis) > 0);
  STEP(logsumexp(x, axis, keepdim), x, axis, keepdim);
}

// Each at most once, counted from either end. None stands for all.
std::vector<int> any_axes(int rank) {
  std::vector<int> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (any_bool()) axes.insert(any_bool() ? axes.begin() : axes.end(), any_bool() ? axis : axis - rank);
  }
  return axes;
}

void draw_over_axes(ProgramBuilder& b) {
  const Value x = b.any();
  const std::vector<int> axes = any_axes(x.dim());
  const bool keep = any_bool();
  switch (x.numel() == 0 ? 0 : any_between(0, 4)) {
    case 0: STEP(sum(x, axes, keep), x, axes, keep); break;
    case 1: STEP(mean(x, axes, keep), x, axes, keep); break;
    case 2: STEP(logsumexp(x, axes, keep), x, axes, keep); break;
    case 3: STEP(amax(x, axes, keep), x, axes, keep); break;
    default: STEP(amin(x, axes, keep), x, axes, keep);
  }
}

void draw_cumsum(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  STEP(cumsum(x, axis), x, axis);
}

void draw_norm(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool keep = any_bool();
  STEP(norm(x, axis, keep), x, axis, keep);
}

void draw_normalize(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  // Rows fall on both sides of this eps.
  STEP(normalize(x, axis, 0.613), x, axis);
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

void draw_sort(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const bool descending = any_bool();
  // Among more, two would be so close that rounding could swap their gradients.
  require(x.numel() * x.size(axis) <= 20'000);
  STEP(sort(x, {axis, descending}).values, x, axis, descending);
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

template <Metric Chosen>
Tensor knn_distances(const Tensor& x, const Tensor& y, int64_t k, bool exclude_self) {
  return knn(x, y, k, {.metric = Chosen, .exclude_self = exclude_self}).distances.to(x.dtype());
}

void draw_knn(ProgramBuilder& b) {
  const Value x = b.without_ties(b.of_rank(1, 2));
  const Value y = any_bool() ? x : b.without_ties(b.of_shape(resized(x.shape(), 0, b.any_size())));
  const bool exclude_self = any_bool();
  const int64_t k = any_between(0, 3);
  // Padding is infinite. Among more pairs, two would be so close that rounding could swap their gradients.
  require(k < y.size(0) && x.size(0) * y.size(0) <= 2'000);
  if (any_bool()) {
    STEP(knn_distances<Metric::euclidean>(x, y, k, exclude_self), x, y, k, exclude_self);
  } else if (x.dim() == 1 || x.size(1) < 3 || any_bool()) {
    STEP(knn_distances<Metric::inner_product>(x, y, k, exclude_self), x, y, k, exclude_self);
  } else {
    STEP(knn_distances<Metric::cosine>(x, y, k, exclude_self), x, y, k, exclude_self);
  }
}

void draw_neighbours(ProgramBuilder& b) { any_between(0, 2) == 0 ? draw_nearest(b) : draw_knn(b); }

}  // namespace

StepKinds reduction_steps() {
  return {{"sum", draw_sum},
          {"mean", draw_mean},
          {"max or min", draw_extreme},
          {"max or min along an axis", draw_extremes_along_axis},
          {"amax or amin", draw_shared_extremes},
          {"logsumexp", draw_logsumexp},
          {"a reduction over a list of axes", draw_over_axes},
          {"cumsum", draw_cumsum},
          {"norm", draw_norm},
          {"normalize", draw_normalize},
          {"topk", draw_topk},
          {"sort", draw_sort},
          {"nearest_with_distances or knn", draw_neighbours}};
}

}  // namespace backreel::testing

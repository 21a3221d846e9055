#include "tests/stress/program_builder.h"

// Joining, splitting and indexing, as steps of random programs.
namespace backreel::testing {
namespace {

// More would leave the rest of a program little else to choose from.
constexpr int64_t kMaxParts = 4;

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

void draw_split(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const int64_t size = (x.size(axis) / any_between(2, kMaxParts)) + 1;
  const std::vector<int64_t> sizes = sizes_between(any_boundaries(x.size(axis), any_between(1, kMaxParts)));
  any_bool() ? STEP(split(x, size, axis), x, size, axis) : STEP(split(x, sizes, axis), x, sizes, axis);
}

void draw_unbind(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  require(x.size(axis) > 0 && x.size(axis) <= kMaxParts);
  STEP(unbind(x, axis), x, axis);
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

void draw_bincount(ProgramBuilder& b) {
  const Value weights = b.any();
  const int64_t length = b.any_size();
  const Tensor bins = any_indices(length, weights.shape());
  STEP(bincount(bins, length, weights), bins, length, weights);
}

void draw_triangle(ProgramBuilder& b) {
  const Value x = b.of_rank(2);
  const int64_t diagonal = any_between(-2, 2);
  any_bool() ? STEP(tril(x, diagonal), x, diagonal) : STEP(triu(x, diagonal), x, diagonal);
}

}  // namespace

StepKinds indexing_steps() {
  return {{"cat", draw_cat},
          {"stack", draw_stack},
          {"split", draw_split},
          {"unbind", draw_unbind},
          {"index_select", draw_index_select},
          {"index_add", draw_index_add},
          {"gather", draw_gather},
          {"embedding", draw_embedding},
          {"bincount", draw_bincount},
          {"tril or triu", draw_triangle}};
}

}  // namespace backreel::testing

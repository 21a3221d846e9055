#include <numeric>
#include <utility>

#include "tests/stress/program_builder.h"

// Views and copies, as steps of random programs.
namespace backreel::testing {
namespace {

void draw_reshape(ProgramBuilder& b) {
  const Value x = b.any();
  const int rank = static_cast<int>(any_between(1, 4));
  Shape shape = any_factoring(x.numel(), rank);
  if (x.numel() > 0 && any_bool()) shape = resized(shape, any_axis(rank), -1);
  STEP(x.reshape(shape), x, shape);
}

void draw_transpose(ProgramBuilder& b) {
  const Value x = b.of_rank(2);
  const int first = any_axis(x.dim());
  const int second = any_axis(x.dim());
  STEP(x.transpose(first, second), x, first, second);
}

void draw_permute(ProgramBuilder& b) {
  const Value x = b.of_rank(2);
  std::vector<int> axes(x.dim());
  std::iota(axes.begin(), axes.end(), 0);
  for (int i = 1; i < x.dim(); ++i) std::swap(axes[i], axes[any_between(0, i)]);
  STEP(x.permute(axes), x, axes);
}

void draw_slice(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const int64_t start = any_between(0, x.size(axis) / 2) - (any_bool() ? x.size(axis) : 0);
  const int64_t end = any_between(x.size(axis) / 2, x.size(axis) + 1);
  STEP(x.slice(axis, start, end), x, axis, start, end);
}

Tensor swap_parts(const Tensor& x, int axis, int64_t cut) {
  return cat({x.slice(axis, cut).contiguous(), x.slice(axis, 0, cut)}, axis);
}

void draw_partition(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  const int64_t cut = any_between(0, x.size(axis));
  STEP(swap_parts(x, axis, cut), x, axis, cut);
}

void draw_select(ProgramBuilder& b) {
  const Value x = b.of_rank(1);
  const int axis = any_axis(x.dim());
  require(x.size(axis) > 0);
  const int64_t position = any_between(0, x.size(axis) - 1);
  STEP(x.select(axis, position), x, axis, position);
}

void draw_expand(ProgramBuilder& b) {
  const Value x = b.any();
  Shape shape;
  if (any_bool()) shape.push_back(b.any_size());
  for (const int64_t size : x.shape()) {
    const int64_t kept = any_bool() ? size : -1;
    shape.push_back(size == 1 ? b.any_size() : kept);
  }
  STEP(x.expand(shape), x, shape);
}

void draw_squeeze(ProgramBuilder& b) {
  const Value x = b.of_rank(3);
  const int axis = any_axis(x.dim());
  any_bool() ? STEP(x.squeeze(axis), x, axis) : STEP(x.squeeze(), x);
}

void draw_unsqueeze(ProgramBuilder& b) {
  const Value x = b.any();
  const int axis = any_axis(x.dim() + 1);
  STEP(x.unsqueeze(axis), x, axis);
}

}  // namespace

StepKinds view_steps() {
  return {{"reshape", draw_reshape},     {"transpose", draw_transpose},
          {"permute", draw_permute},     {"slice", draw_slice},
          {"partition", draw_partition}, {"select", draw_select},
          {"expand", draw_expand},       {"squeeze", draw_squeeze},
          {"unsqueeze", draw_unsqueeze}, UNARY_KIND(x.contiguous()),
          UNARY_KIND(x.clone()),         UNARY_KIND(x.to(Device::cpu()).to(x.device()))};
}

}  // namespace backreel::testing

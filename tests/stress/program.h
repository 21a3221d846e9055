#pragma once

#include <backreel/tensor.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace backreel::testing {

// A function of a few leaves, made of views and ops, that runs on any device and in any float type.
struct Program {
  // Computes some values from earlier ones. Leaves and results of steps share one numbering.
  using Step = std::function<void(Tensors& values)>;

  uint64_t seed = 0;
  // On the CPU in f64, with values that f32 holds exactly. Not all are tracked.
  Tensors leaves;
  std::vector<size_t> leaf_numbers, result_numbers;
  size_t value_count = 0;
  std::vector<Step> steps;
  std::vector<std::string> kinds_drawn;
  // As code, a line a step.
  std::string text;

  // All the results, flattened and joined. Those of odd number are transposed first, so their gradients start
  // out strided.
  Tensor operator()(const Tensors& given_leaves) const { return run(given_leaves, false); }
  // With `stores_in_f32`, each f64 value is rounded to f32 before the next step reads it.
  Tensor run(const Tensors& given_leaves, bool stores_in_f32) const;
};

struct ProgramSize {
  int64_t longest_leaf_axis;
  int64_t max_elements;  // Of any one value.
};

// From 5 to 15 draws from the tables of steps.
Program random_program(uint64_t seed, ProgramSize size);

std::vector<std::string> names_of_step_kinds();

}  // namespace backreel::testing

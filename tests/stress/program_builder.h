#pragma once

#include <backreel/backreel.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "tests/stress/program.h"
#include "tests/support/expect.h"
#include "tests/support/inputs.h"

namespace backreel::testing {

// A leaf or a step's result in a program that is being built, with what it holds on the CPU in f64.
struct Value {
  size_t number = 0;
  Tensor sample;

  const Shape& shape() const { return sample.shape(); }
  int dim() const { return sample.dim(); }
  int64_t size(int axis) const { return sample.size(axis); }
  int64_t numel() const { return sample.numel(); }
};

// Unless it holds, the draw of a step is undone and another takes its place.
void require(bool suits);

Tensor any_indices(int64_t bound, const Shape& shape);
// Counted from either end.
int any_axis(int rank);
Shape resized(Shape shape, int axis, int64_t size);
// Any shape of that rank with that many elements.
Shape any_factoring(int64_t elements, int rank);
// With some leading axes dropped and some others set to 1, so that it broadcasts to `shape`.
Shape any_narrowing(const Shape& shape);

// An argument of a step is a Value, which may be optional, a Tensor of indices or a plain setting. These give
// it as the op takes it.
inline Tensor resolved(const Value& value, const Tensors& values) { return values[value.number]; }
inline Tensor resolved(const std::optional<Value>& value, const Tensors& values) {
  return value ? values[value->number] : Tensor{};
}
inline Tensor resolved(const Tensor& indices, const Tensors& values) {
  return indices.defined() ? any_index_form(indices, values.front().device()) : indices;
}
auto resolved(const auto& setting, const Tensors& /*values*/) { return setting; }

// These give it as the program's text shows it.
std::string spelled(const Value& value);
std::string spelled(const Tensor& indices);
std::string spelled(const std::vector<int>& axes);
std::string spelled(const std::vector<int64_t>& sizes);
std::string spelled(Activation activation);
std::string spelled(bool flag);
std::string spelled(const auto& setting) { return printed(setting); }
template <class T>
std::string spelled(const std::optional<T>& argument) {
  return argument ? spelled(*argument) : "{}";
}

class ProgramBuilder {
 public:
  ProgramBuilder(uint64_t seed, ProgramSize size);

  void draw_step();
  void draw_steps_in_checkpoint();
  Program finish();

  // The rest is for the tables of steps.

  // A program has few different sizes, so that shapes often meet and values can be used again.
  int64_t any_size() const { return any_of(sizes_); }

  // Operands, all of moderate size. Each may add a leaf, or a step that adapts an earlier value.
  Value any();
  Value of_rank(int min_rank, int max_rank = Shape::kMaxRank);
  Value of_shape(const Shape& shape);
  std::optional<Value> maybe_of_shape(const Shape& shape);
  Value broadcasting_with(const Value& other);
  Value new_leaf(const Shape& shape);
  // A function of `x` that stays well above zero.
  Value positive(const Value& x);
  // For an op whose result jumps at a tie, which rounding may break either way. Others take ties as they
  // come: values that are equal for all leaves, as after `expand`, pass on the same gradient whichever is
  // chosen.
  Value without_ties(const Value& x);

  // Use it through STEP. Returns the first result.
  template <class Op, class... Arguments>
  Value add(std::string_view code, std::string_view names, Op op, const Arguments&... arguments) {
    (note_use(arguments), ...);
    const auto compute = [op, arguments...](const Tensors& values) {
      return Tensors{op(std::tuple{resolved(arguments, values)...})};
    };
    return append(with_arguments(code, names, {spelled(arguments)...}), compute);
  }

 private:
  static std::string with_arguments(std::string_view code, std::string_view names,
                                    const std::vector<std::string>& arguments);
  Value append(const std::string& code, const MultiFunction& compute);
  Value number(const Tensor& sample);
  Value moderated(size_t number);
  void note_use(const Value& value) { std::erase(unused_, value.number); }
  void note_use(const std::optional<Value>& value) {
    if (value) note_use(*value);
  }
  void note_use(const auto& /*other_argument*/) {}
  void write_line(const std::string& line);

  Program program_;
  int64_t max_elements_;
  std::array<int64_t, 4> sizes_{};
  Tensors samples_;
  // What is left here at the end becomes the program's results, so that every step counts.
  std::vector<size_t> unused_;
  std::string indent_;
};

struct StepKind {
  std::string name;
  void (*draw)(ProgramBuilder& b);
};
using StepKinds = std::vector<StepKind>;

// The tables, and all of them together. To add an op, write a function that draws its arguments, and list it
// in one.
StepKinds view_steps();
StepKinds elementwise_steps();
StepKinds reduction_steps();
StepKinds indexing_steps();
StepKinds layer_steps();
StepKinds sequence_steps();
StepKinds router_steps();
const StepKinds& step_kinds();

}  // namespace backreel::testing

// Adds an expression to the builder `b`, both to run and as text. List the variables that it uses after it.
// Inside it, each Value is a Tensor. It gives a Tensor, or Tensors.
#define STEP(expression, ...)                  \
  b.add(                                       \
      #expression, #__VA_ARGS__,               \
      [](const auto& arguments) {              \
        const auto& [__VA_ARGS__] = arguments; \
        return expression;                     \
      },                                       \
      __VA_ARGS__)

// A row of a table, for an expression of any `x`.
#define UNARY_KIND(expression)           \
  StepKind {                             \
    #expression, [](ProgramBuilder& b) { \
      const Value x = b.any();           \
      STEP(expression, x);               \
    }                                    \
  }

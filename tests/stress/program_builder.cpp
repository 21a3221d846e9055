#include "tests/stress/program_builder.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <exception>
#include <map>
#include <sstream>
#include <utility>

namespace backreel::testing {
namespace {

class UnsuitableDraw : public std::exception {};

bool one_in(int64_t count) { return any_between(1, count) == 1; }

template <class T>
const T& any_among(const std::vector<T>& choices) {
  return choices[any_between(0, std::ssize(choices) - 1)];
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string listed(const auto& items) {
  std::string list;
  for (const auto& item : items) list += (list.empty() ? "" : ", ") + printed(item);
  return "{" + list + "}";
}

bool is_in_a_name(char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

}  // namespace

void require(bool suits) {
  if (!suits) throw UnsuitableDraw();
}

Tensor any_indices(int64_t bound, const Shape& shape) {
  require(bound > 0 || element_count(shape) == 0);
  return randint(0, std::max<int64_t>(bound, 1), shape);
}

int any_axis(int rank) { return static_cast<int>(any_between(-rank, rank - 1)); }

Shape resized(Shape shape, int axis, int64_t size) {
  shape[axis < 0 ? axis + shape.size() : axis] = size;
  return shape;
}

Shape any_factoring(int64_t elements, int rank) {
  if (elements == 0) return resized(any_shape(rank, rank, 1, 3), any_axis(rank), 0);
  Shape shape(std::vector<int64_t>(rank, 1));
  for (int64_t factor = 2; elements > 1; ++factor) {
    for (; elements % factor == 0; elements /= factor) shape[any_between(0, rank - 1)] *= factor;
  }
  return shape;
}

Shape any_narrowing(const Shape& shape) {
  Shape narrow;
  const size_t dropped = one_in(3) ? any_between(0, std::ssize(shape)) : 0;
  for (size_t axis = dropped; axis < shape.size(); ++axis) narrow.push_back(one_in(4) ? 1 : shape[axis]);
  return narrow;
}

std::string spelled(const Value& value) { return "v" + printed(value.number); }
std::string spelled(const std::vector<int>& axes) { return listed(axes); }
std::string spelled(const std::vector<int64_t>& sizes) { return listed(sizes); }
std::string spelled(bool flag) { return flag ? "true" : "false"; }

std::string spelled(const Tensor& indices) {
  if (!indices.defined()) return "{}";
  return "i64" + printed(indices.shape()) +
         (indices.numel() > 16 ? "{...}" : listed(indices.to_vector<int>()));
}

std::string spelled(Activation activation) {
  return std::array{"none", "relu", "squared_relu"}.at(static_cast<size_t>(activation));
}

const StepKinds& step_kinds() {
  static const StepKinds all = [] {
    StepKinds kinds{{"checkpoint", [](ProgramBuilder& b) { b.draw_steps_in_checkpoint(); }}};
    for (const StepKinds& table : {view_steps(), elementwise_steps(), reduction_steps(), indexing_steps(),
                                   layer_steps(), sequence_steps(), router_steps()}) {
      kinds.insert(kinds.end(), table.begin(), table.end());
    }
    return kinds;
  }();
  return all;
}

ProgramBuilder::ProgramBuilder(uint64_t seed, ProgramSize size) : max_elements_(size.max_elements) {
  program_.seed = seed;
  write_line("// The program of seed " + printed(seed) + ", with leaves of axes up to " +
             printed(size.longest_leaf_axis));
  const int64_t longest = size.longest_leaf_axis;
  const int64_t long_size = any_between((longest + 1) / 2, longest);
  // The fastest GPU kernels take only multiples of 8.
  const int64_t aligned_size = longest < 8 ? longest : 8 * any_between(1, longest / 8);
  sizes_ = {long_size, aligned_size, any_between(2, 3), one_in(5) ? 0 : any_between(1, 2)};
}

void ProgramBuilder::draw_step() {
  const ProgramBuilder before = *this;
  const StepKind& kind = any_among(step_kinds());
  try {
    kind.draw(*this);
    program_.kinds_drawn.push_back(kind.name);
  } catch (const UnsuitableDraw&) {
    *this = before;
    draw_step();
  }
}

void ProgramBuilder::draw_steps_in_checkpoint() {
  std::vector<Program::Step> outer_steps = std::exchange(program_.steps, {});
  write_line("checkpoint {");
  const std::string outer_indent = std::exchange(indent_, indent_ + "  ");
  for (int64_t left = any_between(1, 4); left > 0; --left) draw_step();
  indent_ = outer_indent;
  write_line("}");

  const MultiFunction inner = [steps = std::move(program_.steps)](Tensors values) {
    for (const Program::Step& step : steps) step(values);
    return values;
  };
  outer_steps.emplace_back([inner](Tensors& values) { values = checkpoint(inner, values); });
  program_.steps = std::move(outer_steps);
}

Program ProgramBuilder::finish() {
  program_.value_count = samples_.size();
  program_.result_numbers = unused_;
  // Some values on the way are results too, so that a rule often finds a gradient waiting at its input.
  for (size_t number = 0; number < samples_.size(); ++number) {
    const bool is_leaf = std::ranges::count(program_.leaf_numbers, number) > 0;
    if (!is_leaf && one_in(4)) program_.result_numbers.push_back(number);
  }
  std::vector<std::string> names;
  names.reserve(program_.result_numbers.size());
  for (const size_t number : program_.result_numbers) names.push_back(spelled(Value{number, {}}));
  write_line("return " + listed(names));
  return program_;
}

Value ProgramBuilder::any() {
  if (samples_.empty() || one_in(16)) {
    Shape shape;
    for (int64_t rank = any_of(std::array{0, 1, 2, 2, 2, 3, 3, 4}); rank > 0; --rank) {
      shape.push_back(any_size());
    }
    return new_leaf(shape);
  }
  // Mostly it lengthens a chain, and else it starts a branch.
  const bool branches = unused_.empty() || one_in(3);
  const size_t chosen = branches ? any_between(0, std::ssize(samples_) - 1) : any_among(unused_);
  // A sum or an empty slice would otherwise leave the rest of the program little to do.
  return samples_[chosen].numel() > 1 || one_in(4) ? moderated(chosen) : any();
}

Value ProgramBuilder::of_rank(int min_rank, int max_rank) {
  ProgramBuilder& b = *this;
  Value x = any();
  const int rank = std::clamp(x.dim(), min_rank, max_rank);
  if (rank == x.dim()) return x;
  const Shape shape = any_factoring(x.numel(), rank);
  return STEP(x.reshape(shape), x, shape);
}

Value ProgramBuilder::of_shape(const Shape& shape) {
  ProgramBuilder& b = *this;
  std::vector<size_t> fitting;
  for (size_t i = 0; i < samples_.size(); ++i) {
    if (samples_[i].numel() == element_count(shape)) fitting.push_back(i);
  }
  if (fitting.empty() || one_in(4)) return new_leaf(shape);
  const Value x = moderated(any_among(fitting));
  return x.shape() == shape ? x : STEP(x.reshape(shape), x, shape);
}

std::optional<Value> ProgramBuilder::maybe_of_shape(const Shape& shape) {
  if (one_in(3)) return std::nullopt;
  return of_shape(shape);
}

Value ProgramBuilder::broadcasting_with(const Value& other) {
  Shape shape = any_narrowing(other.shape());
  for (int from_end = 1; from_end <= std::ssize(shape); ++from_end) {
    if (other.size(-from_end) == 1 && any_bool()) shape = resized(shape, -from_end, any_size());
  }
  return of_shape(shape);
}

Value ProgramBuilder::new_leaf(const Shape& shape) {
  require(element_count(shape) <= max_elements_);
  const bool is_tracked = samples_.empty() || !one_in(6);
  const Value value = number(randn(shape).to(f64));
  program_.leaves.push_back(is_tracked ? leaf(value.sample) : value.sample);
  program_.leaf_numbers.push_back(value.number);
  write_line(spelled(value) + " = " + (is_tracked ? "tracked" : "untracked") + " leaf " +
             printed(program_.leaves.size() - 1) + "  // " + printed(shape));
  return value;
}

Value ProgramBuilder::positive(const Value& x) {
  ProgramBuilder& b = *this;
  return STEP(sin(x) + 1.5, x);
}

Value ProgramBuilder::without_ties(const Value& x) {
  ProgramBuilder& b = *this;
  const Value noise = new_leaf(x.shape());
  return STEP(x + noise, x, noise);
}

std::string ProgramBuilder::with_arguments(std::string_view code, std::string_view names,
                                           const std::vector<std::string>& arguments) {
  std::map<std::string, std::string> argument_named;
  std::istringstream name_list{std::string(names)};
  for (const std::string& argument : arguments) {
    std::string name;
    std::getline(name_list >> std::ws, name, ',');
    argument_named[name] = argument;
  }
  std::string text;
  while (!code.empty()) {
    const auto name_length = std::ranges::find_if_not(code, is_in_a_name) - code.begin();
    const std::string token(code.substr(0, std::max<size_t>(name_length, 1)));
    const bool is_member = text.ends_with('.');
    text += !is_member && argument_named.contains(token) ? argument_named[token] : token;
    code.remove_prefix(token.size());
  }
  return text;
}

Value ProgramBuilder::append(const std::string& code, const MultiFunction& compute) {
  Tensors results;
  try {
    results = compute(samples_);
  } catch (const Error& error) {
    throw Error(program_.text + code + "\nthrew " + error.what());
  }
  const size_t first = samples_.size();
  std::string names;
  std::string shapes;
  for (const Tensor& result : results) {
    require(result.numel() <= max_elements_ && result.dim() <= 5);
    names += (names.empty() ? "" : ", ") + spelled(number(result));
    shapes += " " + printed(result.shape());
  }
  // An op with several results must cope with a gradient for only some.
  if (results.size() > 1 && any_bool()) std::erase(unused_, first + any_between(0, std::ssize(results) - 1));
  write_line(names + " = " + code + "  //" + shapes);
  program_.steps.emplace_back(
      [compute, first](Tensors& values) { std::ranges::copy(compute(values), &values[first]); });
  return {first, results.front()};
}

Value ProgramBuilder::number(const Tensor& sample) {
  unused_.push_back(samples_.size());
  samples_.push_back(sample);
  return {unused_.back(), sample};
}

// Chains of products and powers would otherwise overflow, or saturate what follows them.
Value ProgramBuilder::moderated(size_t number) {
  constexpr double kLargestOperand = 5;
  ProgramBuilder& b = *this;
  Value x{number, samples_[number]};
  const double largest = x.numel() == 0 ? 0 : max(abs(x.sample)).item<double>();
  if (largest <= kLargestOperand) return x;
  const double divisor = std::ceil(largest / kLargestOperand);
  return STEP(x / divisor, x, divisor);
}

void ProgramBuilder::write_line(const std::string& line) { program_.text += indent_ + line + "\n"; }

}  // namespace backreel::testing

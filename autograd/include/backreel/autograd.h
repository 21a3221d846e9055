#pragma once

#include <backreel/tensor.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <iosfwd>
#include <string_view>
#include <type_traits>
#include <utility>

namespace backreel {

namespace detail {
struct BackwardFrame;
}

/// While one lives, this thread records nothing and may write to tracked tensors in place.
class NoGrad {
 public:
  [[nodiscard]] NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool was_enabled_;
};

/// False under NoGrad, and inside a backward function.
bool is_grad_enabled();

/// Returns `output` as a differentiable function of `inputs`, in place of any history it had.
/// `backward` maps its gradient to one per input, where an undefined tensor stands for zero.
/// The tape cannot see what the closure holds, so it counts every input and the output as saved.
Tensor record(std::string_view name, const Tensors& inputs, Tensor output,
              std::function<Tensors(const Tensor& grad_output)> backward);

/// `record` for an op of one input, whose `backward` returns that input's gradient alone.
template <class Backward>
  requires std::same_as<std::remove_cvref_t<std::invoke_result_t<Backward&, const Tensor&>>, Tensor>
Tensor record(std::string_view name, const Tensors& inputs, Tensor output, Backward backward) {
  return record(
      name, inputs, std::move(output),
      [rule = std::move(backward)](const Tensor& grad_output) mutable { return Tensors{rule(grad_output)}; });
}

/// What the general form of `record` hands to a backward function. Indices follow the Recording.
class BackwardContext {
 public:
  /// An output's gradient, which may be strided. Undefined if none reached it; at least one is defined.
  const Tensor& grad(std::size_t output = 0) const;
  /// One of the tensors that the Recording saved.
  const Tensor& saved(std::size_t index) const;
  /// Whether this input's gradient will be used. If not, return an undefined tensor for it.
  bool needs(std::size_t input) const;
  /// The shape of an input whose gradient is needed.
  const Shape& shape(std::size_t input) const;
  /// The dtype that a needed gradient accumulates in: the input's, unless Tensor::set_grad_dtype widened it.
  /// A gradient may be returned in either.
  DType grad_dtype(std::size_t input) const;

 private:
  friend struct detail::BackwardFrame;
  explicit BackwardContext(const detail::BackwardFrame& frame) : frame_(frame) {}

  const detail::BackwardFrame& frame_;
};

/// One call of an op, for the general form of `record`. Inputs and saved tensors may be undefined.
struct Recording {
  Tensors inputs;      ///< What the outputs are differentiated with respect to.
  Tensors outputs;     ///< Integer outputs pass through untracked.
  Tensors saved = {};  ///< Kept until the record has run. Backward throws if one was written to meanwhile.
  /// Returns one gradient per input. Without it, a backward that reaches the op throws.
  std::function<Tensors(const BackwardContext&)> backward = {};
};

/// Appends a record to the tape if any input is tracked, and returns the outputs to use from here on.
Tensors record(std::string_view name, Recording recording);

/// Lists the records behind a result, oldest first, with their shapes and saved bytes.
void print_tape(std::ostream& out, const Tensor& result);
/// Writes the records behind a result as a graph in Graphviz's DOT language.
void write_tape_graphviz(std::ostream& out, const Tensor& result);

}  // namespace backreel

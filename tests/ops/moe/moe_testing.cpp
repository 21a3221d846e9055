#include "tests/ops/moe/moe_testing.h"

#include <algorithm>
#include <cmath>

namespace backreel::testing {
namespace {

constexpr std::array<std::string_view, 6> kResultNames{"dx",    "dweights",  "dgate_up",
                                                       "ddown", "dresidual", "y"};

// The most that one rounding changes a value by. The wide dtypes' sums are rounded at every term too.
double unit_of(DType dtype) {
  switch (dtype) {
    case bf16: return 0x1p-8;
    case f16: return 0x1p-11;
    case f32: return 0x1p-19;
    default: return 0x1p-47;
  }
}

Tensor as_stack(const Tensor& values, Device device) {
  const Tensor wide = values.detach().to(device).to(f64);
  return wide.dim() == 2 ? wide.unsqueeze(0) : wide;
}

// The error of an element follows the size of its row and column, since intermediates are rounded before
// they are summed. That bound finds one wrong row, and the tighter one on each matrix finds one lost term of
// every sum. A matrix of zeros, such as the gradient of an unused expert, must be exact.
void expect_near(const Tensor& actual, const Tensor& expected, double unit) {
  REQUIRE(actual.shape() == expected.shape());
  if (actual.numel() == 0) return;
  const Tensor exact = as_stack(expected, actual.device());
  const Tensor error = abs(as_stack(actual, actual.device()) - exact);
  const auto rms = [](const Tensor& values, const std::vector<int>& axes) {
    return sqrt(mean(square(values), axes, true));
  };
  const auto worst = [&](const Tensor& errors, const Tensor& scale) {
    return max(where(errors == 0, 0, errors / scale)).item<double>() / unit;
  };
  const Tensor typical = rms(exact, {1, 2});
  // For a few sums that all happen to cancel.
  const Tensor floor = (typical > 0).to(f64) / 4;
  CHECK(worst(error, abs(exact) + rms(exact, {1}) + rms(exact, {2}) + floor) <= 24);
  CHECK(worst(rms(error, {1, 2}), typical + floor) <= 2 + (16 / std::sqrt(exact.size(1) * exact.size(2))));
}

}  // namespace

MoeCase::MoeCase(const Tensor& chosen, const MoeSpec& spec, Device device)
    : experts(chosen.to(device)), activation(spec.activation) {
  const auto draw = [&](const Shape& shape, int64_t terms = 1) {
    return (normal(shape, device, spec.dtype == f64 ? f64 : f32) / std::sqrt(std::max<int64_t>(terms, 1)))
        .to(spec.dtype);
  };
  const Shape tokens{chosen.size(0), spec.width};
  const int64_t projected = spec.hidden * (activation == ExpertActivation::squared_relu ? 1 : 2);
  // No weight is so small that it would hide its slot.
  const Tensor weights = draw(chosen.shape(), 16);
  inputs = {draw(tokens), where(weights < 0, weights - 0.5, weights + 0.5),
            draw({spec.experts, projected, spec.width}, spec.width),
            draw({spec.experts, spec.width, spec.hidden}, spec.hidden)};
  if (spec.has_residual) inputs.push_back(draw(tokens));
  dy = draw(tokens);
}

MoeCase MoeCase::changed(const std::function<Tensor(const Tensor&)>& change) const {
  MoeCase other = *this;
  for (Tensor& input : other.inputs) input = change(input);
  other.dy = change(dy);
  return other;
}

MoeCase MoeCase::transposed(MoeTensor matrix) const {
  MoeCase other = *this;
  other.inputs[matrix] = inputs[matrix].transpose(1, 2).contiguous().transpose(1, 2);
  return other;
}

Tensors MoeCase::leaves() const {
  Tensors tracked;
  for (const Tensor& input : inputs) tracked.push_back(leaf(input));
  return tracked;
}

Tensors MoeCase::results(const Tensors& leaves) const {
  const Tensor y = (*this)(leaves);
  CHECK(y.dtype() == leaves[kX].dtype());
  y.backward(dy);
  Tensors found(kY + 1);
  for (size_t i = 0; i < leaves.size(); ++i) {
    found[i] = leaves[i].grad();
    REQUIRE(found[i].defined() == leaves[i].requires_grad());
  }
  found[kY] = y.detach();
  return found;
}

Tensors MoeCase::reference_results() const {
  const MoeOptions options{.activation = activation,
                           .residual = inputs.size() > kResidual ? inputs[kResidual] : Tensor{}};
  const Tensors& in = inputs;
  const auto grads =
      reference::moe_backward(dy, in[kX], experts, in[kWeights], in[kGateUp], in[kDown], options);
  return {grads.dx,
          grads.dweights,
          grads.dgate_up,
          grads.ddown,
          dy,
          reference::moe(in[kX], experts, in[kWeights], in[kGateUp], in[kDown], options)};
}

Tensor experts_with_sizes(const std::vector<int64_t>& sizes, int64_t choices) {
  std::vector<int64_t> ids(5, -1);
  for (int64_t expert = 0; expert < std::ssize(sizes); ++expert) ids.insert(ids.end(), sizes[expert], expert);
  while (std::ssize(ids) % choices != 0) ids.push_back(-1);
  return index_select(tensor(ids), 0, argsort(rand({std::ssize(ids)}))).reshape({-1, choices});
}

void expect_near_results(const Tensors& actual, const Tensors& expected, DType dtype, Where where) {
  for (size_t i = 0; i < actual.size(); ++i) {
    INFO(kResultNames.at(i), " in ", printed(dtype), ", checked at ", std::string(where.file_name()), ":",
         where.line());
    if (actual[i].defined()) expect_near(actual[i], expected.at(i), unit_of(dtype));
  }
}

void expect_same_results(const Tensors& actual, const Tensors& expected, Where where) {
  for (size_t i = 0; i < expected.size(); ++i) {
    INFO(kResultNames.at(i));
    if (expected[i].defined()) expect_same_bits(actual.at(i), expected[i], where);
  }
}

void expect_moe_like_reference(const MoeCase& layer, Where where) {
  INFO("experts ", layer.experts.shape(), ", down ", layer.inputs[kDown].shape(), ", activation ",
       static_cast<int>(layer.activation));
  const Tensors expected = layer.reference_results();
  with_each_kernel_choice([&] { expect_near_results(layer.results(), expected, layer.dy.dtype(), where); });
}

void for_each_small_moe(Device device, const std::function<void(const MoeCase&)>& body) {
  // Every expert but the last is used, and token 1 names only expert 1.
  const Tensor experts = experts_with_sizes({20, 17, 3, 0}, 2);
  experts.select(0, 1).fill_(1);
  for (const DType dtype : kFloats) {
    INFO(printed(dtype));
    const MoeCase layer(experts, {.width = 24, .hidden = 16, .dtype = dtype}, device);
    with_each_kernel_choice([&] { body(layer); });
  }
}

}  // namespace backreel::testing

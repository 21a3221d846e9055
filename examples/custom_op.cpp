// Two ops with gradients of their own, one in each form of `record`, checked by finite differences.
#include <backreel/backreel.h>

#include <iostream>

namespace br = backreel;

namespace {

// The short form: one output, and a closure that keeps what it needs.
br::Tensor softplus(const br::Tensor& x) {
  const br::Tensor value = x.detach();
  const br::Tensor y = br::relu(value) + br::log(1 + br::exp(-br::abs(value)));
  return br::record("softplus", {x}, y,
                    [value](const br::Tensor& dy) { return br::Tensors{dy * br::sigmoid(value)}; });
}

// The general form: the tape holds the saved tensors, and says which gradients are wanted.
br::Tensor hypotenuse(const br::Tensor& a, const br::Tensor& b) {
  const br::Tensor length = br::sqrt(br::square(a.detach()) + br::square(b.detach()));
  const auto backward = [](const br::BackwardContext& context) -> br::Tensors {
    const br::Tensor per_length = context.grad() / context.saved(2);
    return {context.needs(0) ? per_length * context.saved(0) : br::Tensor{},
            context.needs(1) ? per_length * context.saved(1) : br::Tensor{}};
  };
  return br::record(
      "hypotenuse",
      {.inputs = {a, b}, .outputs = {length}, .saved = {a, b, length}, .backward = backward})[0];
}

br::Tensor both(const br::Tensors& inputs) { return hypotenuse(softplus(inputs[0]), inputs[1]); }

}  // namespace

int main() {
  const br::Options leaf{.device = br::Device::best(), .requires_grad = true};
  const br::Tensors inputs{br::randn({3, 5}, leaf), br::randn({3, 5}, leaf)};
  br::print_tape(std::cout, both(inputs));

  const br::CheckReport report = br::gradcheck(both, inputs);
  std::cout << '\n' << report;
  return report.passed() ? 0 : 1;
}

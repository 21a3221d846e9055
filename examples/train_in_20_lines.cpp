#include <backreel/backreel.h>

#include <iostream>
namespace br = backreel;

int main() {
  const br::Device device = br::Device::best();
  const br::Tensor x = br::randn({64, 8}, {.device = device});
  const br::Tensor sizes = br::tensor({24, 0, 40});  // Rows for each of three experts.
  const br::Tensor target = br::gmm(x, br::randn({3, 8, 4}, {.device = device}), sizes);
  const br::Tensor experts = br::zeros({3, 8, 4}, {.device = device, .requires_grad = true});
  br::AdamW optimizer({experts}, {.lr = 0.1, .weight_decay = 0});
  for (int step = 0; step < 300; ++step) {
    optimizer.zero_grad();
    br::mse_loss(br::gmm(x, experts, sizes), target).backward();
    optimizer.step();
  }
  br::assert_close(br::gmm(x, experts, sizes), target, {.atol = 1e-3});
  std::cout << "learned on " << device << ": " << experts.select(0, 0) << '\n';
}

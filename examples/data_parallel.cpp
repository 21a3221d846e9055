// train_in_20_lines.cpp on several ranks, each with data of its own: mpirun -n 2 data_parallel
#include <backreel/backreel.h>
#include <backreel/distributed.h>

#include <iostream>
namespace br = backreel;

int main() {
  const br::Communicator ranks = br::Communicator::world();
  const br::Device device = ranks.device();
  const br::Tensor hidden = br::randn({3, 8, 4}, {.device = device});
  br::manual_seed(1 + ranks.rank());  // Until here, all ranks drew the same numbers.
  const br::Tensor x = br::randn({64, 8}, {.device = device});
  const br::Tensor sizes = br::tensor({24, 16, 24});
  const br::Tensor target = br::gmm(x, hidden, sizes);

  const br::Tensor experts = br::randn({3, 8, 4}, {.device = device, .requires_grad = true});
  br::DataParallel parallel(ranks, {experts});
  br::AdamW optimizer({experts}, {.lr = 0.1, .weight_decay = 0});
  for (int step = 0; step < 500; ++step) {
    optimizer.zero_grad();
    parallel.backward(br::mse_loss(br::gmm(x, experts, sizes), target));
    optimizer.step();
  }
  const br::Tensor learned = experts.detach();
  br::assert_close(learned, hidden, {.atol = 1e-3});
  if (ranks.rank() == 0) std::cout << ranks.size() << " ranks learned on " << device << '\n';
}

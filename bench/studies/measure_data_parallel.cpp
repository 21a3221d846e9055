// What exchanging gradients adds to a step of the language model, with the size's batch on each rank.
// Usage: mpirun -n RANKS measure_data_parallel tiny|small|large [ROUNDS]
#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <limits>

#include "bench/ops/step_batches.h"
#include "examples/train_language_model/trainer.h"

namespace {

namespace br = backreel;

constexpr int kStepsInRound = 5;

class Learner {
 public:
  Learner(const lm::Size& size, const lm::Method& method, const br::Communicator& among, br::Device device)
      : model_(seeded_model(size, device)), trainer_(model_, for_all(size, among), {}, method, among) {}

  // Of the slowest rank. As in the trainer, the host reads each step's loss.
  double milliseconds_a_step(const std::vector<bench::Batch>& batches, const br::Communicator& ranks) {
    ranks.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kStepsInRound; ++step) {
      const bench::Batch& batch = batches[steps_done_++ % batches.size()];
      last_loss_ = trainer_.learn(batch.inputs, batch.targets).item<double>();
    }
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    const br::Tensor slowest = br::tensor(std::vector{time.count() / kStepsInRound});
    ranks.all_reduce(slowest, br::ReduceOp::max);
    return slowest.item<double>();
  }

  double last_loss() const { return last_loss_; }

  double megabytes_of_gradients() const {
    std::size_t bytes = 0;
    for (const br::Tensor& one : model_.parameters()) bytes += one.numel() * br::element_size(one.dtype());
    return static_cast<double>(bytes) / 1e6;
  }

 private:
  static lm::Model seeded_model(const lm::Size& size, br::Device device) {
    br::manual_seed(0);
    return {size, device.is_cuda() ? br::bf16 : br::f32, device};
  }

  static lm::Size for_all(lm::Size size, const br::Communicator& among) {
    size.batch *= among.size();
    size.steps = std::numeric_limits<std::int64_t>::max();
    return size;
  }

  lm::Model model_;
  lm::Trainer trainer_;
  std::size_t steps_done_ = 0;
  double last_loss_ = 0;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// All ranks take the same batches, so both learners should learn the same. They take turns, and so meet the
// same clocks and the same load.
void measure(const lm::Size& size, const lm::Method& method, int rounds, const br::Communicator& ranks) {
  const br::Device device = ranks.device();
  br::manual_seed(0);
  const std::vector<bench::Batch> batches = bench::draw_batches(size.batch, size.length, device);
  Learner alone(size, method, br::Communicator::self(), device);
  Learner together(size, method, ranks, device);
  std::vector<double> alone_times;
  std::vector<double> together_times;
  for (int round = 0; round <= rounds; ++round) {
    const double alone_time = alone.milliseconds_a_step(batches, ranks);
    const double together_time = together.milliseconds_a_step(batches, ranks);
    if (round > 0) {
      alone_times.push_back(alone_time);
      together_times.push_back(together_time);
    } else if (!(std::abs(alone.last_loss() - together.last_loss()) < 0.01)) {
      throw std::runtime_error("wrong answer: the exchange has changed the loss");
    }
  }
  if (ranks.rank() != 0) return;
  const double without = median(alone_times);
  const double with = median(together_times);
  std::cout << std::fixed << std::setprecision(3) << (method.capture ? "captured" : "eager") << ", "
            << ranks.size() << " ranks on " << device << ": " << without << " ms without an exchange, "
            << with << " ms with one of " << std::setprecision(1) << alone.megabytes_of_gradients() << " MB ("
            << std::showpos << 100 * ((with / without) - 1) << std::noshowpos << "%)\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const br::Communicator ranks = br::Communicator::world();
    const int rounds = argc == 3 ? std::stoi(argv[2]) : 21;
    if (argc < 2 || argc > 3 || !lm::named_sizes().contains(argv[1]) || rounds < 1) {
      throw std::invalid_argument("usage: mpirun -n RANKS measure_data_parallel tiny|small|large [ROUNDS]");
    }
    const lm::Size size = lm::named_sizes().at(argv[1]);
    if (ranks.device().is_cuda()) measure(size, {.capture = true}, rounds, ranks);
    measure(size, {.capture = false}, rounds, ranks);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "measure_data_parallel: " << error.what() << '\n';
    return 1;
  }
}

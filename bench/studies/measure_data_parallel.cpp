#include <cmath>
#include <iomanip>
#include <iostream>
#include <limits>

#include "bench/ops/step_batches.h"
#include "bench/studies/command_line.h"
#include "bench/studies/timing.h"
#include "examples/train_language_model/trainer.h"

namespace {

namespace br = backreel;

constexpr const char* kSummary =
    "Times what the gradient all-reduce adds to a step of the language model. Start it with mpirun.";
constexpr int kStepsPerRound = 5;

class TrainingRun {
 public:
  TrainingRun(const lm::Size& size, const lm::Method& method, const br::Communicator& among,
              br::Device device)
      : model_(seeded_model(size, device)),
        trainer_(model_, with_batch_on_each_rank(size, among), {}, method, among) {}

  // Of the slowest rank. As in the trainer, the host reads each step's loss.
  double milliseconds_per_step(const std::vector<bench::Batch>& batches, const br::Communicator& ranks) {
    ranks.barrier();
    const double seconds = bench::seconds_for([&] {
      for (int step = 0; step < kStepsPerRound; ++step) {
        const bench::Batch& batch = batches[steps_done_++ % batches.size()];
        last_loss_ = trainer_.train_on_batch(batch.inputs, batch.targets).item<double>();
      }
    });
    const br::Tensor slowest = br::tensor(std::vector{1e3 * seconds / kStepsPerRound});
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

  static lm::Size with_batch_on_each_rank(lm::Size size, const br::Communicator& among) {
    size.batch *= among.size();
    size.steps = std::numeric_limits<std::int64_t>::max();
    return size;
  }

  lm::Model model_;
  lm::Trainer trainer_;
  std::size_t steps_done_ = 0;
  double last_loss_ = 0;
};

// All ranks take the same batches, so both runs should reach the same loss. They are interleaved, so
// they see the same clock speed and load.
void measure(const lm::Size& size, const lm::Method& method, int rounds, const br::Communicator& ranks) {
  const br::Device device = ranks.device();
  br::manual_seed(0);
  const std::vector<bench::Batch> batches = bench::draw_batches(size.batch, size.length, device);
  TrainingRun alone(size, method, br::Communicator::self(), device);
  TrainingRun together(size, method, ranks, device);
  std::vector<double> alone_times;
  std::vector<double> together_times;
  for (int round = 0; round <= rounds; ++round) {
    const double alone_time = alone.milliseconds_per_step(batches, ranks);
    const double together_time = together.milliseconds_per_step(batches, ranks);
    if (round > 0) {
      alone_times.push_back(alone_time);
      together_times.push_back(together_time);
    } else if (!(std::abs(alone.last_loss() - together.last_loss()) < 0.01)) {
      throw std::runtime_error("wrong answer: the exchange has changed the loss");
    }
  }
  if (ranks.rank() != 0) return;
  const double without = bench::median(alone_times);
  const double with = bench::median(together_times);
  std::cout << std::fixed << std::setprecision(3) << (method.capture ? "captured" : "eager") << ", "
            << ranks.size() << " ranks on " << device << ": " << without << " ms without an exchange, "
            << with << " ms with one of " << std::setprecision(1) << alone.megabytes_of_gradients() << " MB ("
            << std::showpos << 100 * ((with / without) - 1) << std::noshowpos << "%)\n";
}

}  // namespace

int main(int argc, char** argv) {
  std::string size_name;
  int rounds = 21;
  const auto add_arguments = [&](CLI::App& app) {
    std::set<std::string> names;
    for (const auto& [name, size] : lm::named_sizes()) names.insert(name);
    bench::add_choice(app, "size", size_name, names, "The model. Each rank takes its whole batch");
    bench::add_count(app, "rounds", rounds, "A time is the median over this many rounds");
  };
  return bench::run_study_program(argc, argv, kSummary, add_arguments, [&] {
    const br::Communicator ranks = br::Communicator::world();
    const lm::Size size = lm::named_sizes().at(size_name);
    if (ranks.device().is_cuda()) measure(size, {.capture = true}, rounds, ranks);
    measure(size, {.capture = false}, rounds, ranks);
    return true;
  });
}

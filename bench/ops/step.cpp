#include <backreel/backreel.h>

#include <limits>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/format.h"
#include "bench/ops/step_plain_loss.h"
#include "examples/train_language_model/trainer.h"

namespace bench {
namespace {

// With a graph, the first step captures it and the others replay it.
constexpr std::size_t kCheckedSteps = 3;

Sizes shape_of(const std::string& size_name) {
  const lm::Size size = lm::named_sizes().at(size_name);
  return {size.width, size.layers, size.experts, size.hidden, size.batch, size.length};
}

// With no last step, the learning rate is constant after its warm-up, however many steps are timed.
lm::Size size_of(const Sizes& shape) {
  return {.width = shape[0],
          .layers = shape[1],
          .experts = shape[2],
          .hidden = shape[3],
          .batch = shape[4],
          .length = shape[5],
          .steps = std::numeric_limits<std::int64_t>::max(),
          .rate = 1e-3};
}

// What all passes have in common.
struct TrainingConfig {
  lm::Size size;
  br::DType dtype;
  br::Device device;
  std::int64_t weights_seed;
  std::vector<Batch> batches;

  lm::Model new_model() const {
    br::manual_seed(weights_seed);
    return {size, dtype, device};
  }
};

struct Pass {
  const char* name;
  lm::Method method;
};

constexpr Pass kEager{"eager", {.capture = false}};

std::vector<Pass> passes_on(br::Device device) {
  std::vector<Pass> passes{kEager, {"checkpointed", {.capture = true, .recompute = true}}};
  if (device.is_cuda()) passes.insert(passes.begin(), {"captured", {.capture = true}});
  return passes;
}

// A model and its trainer, which cycle through the batches.
class TrainingRun {
 public:
  TrainingRun(const TrainingConfig& config, const Pass& pass)
      : batches_(config.batches),
        model_(config.new_model()),
        trainer_(model_, config.size, {}, pass.method) {}

  br::Tensor step() {
    const Batch& batch = batches_[steps_done_++ % batches_.size()];
    return trainer_.train_on_batch(batch.inputs, batch.targets);
  }

  const br::Tensors& parameters() const { return model_.parameters(); }

 private:
  std::vector<Batch> batches_;
  lm::Model model_;
  lm::Trainer trainer_;
  std::size_t steps_done_ = 0;
};

// Sums in f64, which show a change in the last bit of one weight.
br::Tensor checksums_of(const br::Tensors& parameters) {
  br::Tensors sums;
  for (const br::Tensor& parameter : parameters) sums.push_back(br::sum(parameter.detach().to(br::f64)));
  return br::stack(sums).to(br::Device::cpu());
}

// For each pass: the losses of its first steps, and the checksums of its parameters after them.
br::Tensors first_steps(const TrainingConfig& config) {
  br::Tensors answer;
  for (const Pass& pass : passes_on(config.device)) {
    TrainingRun training(config, pass);
    std::vector<double> losses(kCheckedSteps);
    for (double& loss : losses) loss = training.step().item<double>();
    answer.insert(answer.end(), {br::tensor(losses), checksums_of(training.parameters())});
  }
  return answer;
}

// Beyond rounding, a near tie may send a token to another expert: seldom in f32, but in 16 bits for a share
// of all tokens. At random weights their errors cancel. After training they grow with the drop in loss.
br::Tolerance loss_tolerance(const TrainingConfig& config, double loss_drop) {
  const auto tokens = static_cast<double>(config.size.batch * config.size.length);
  if (config.dtype == br::f32) return {.atol = 1e-5 + (0.25 / tokens)};
  return {.atol = 1e-2 + (0.5 / std::sqrt(tokens)) + (0.05 * std::abs(loss_drop))};
}

// Checks an eager run against plain_loss, and then that every pass gives that run's bits.
void check(const TrainingConfig& config, const br::Tensors& answer) {
  TrainingRun training(config, kEager);
  const br::Tensor untrained = checksums_of(training.parameters());
  std::vector<double> plain_losses;
  std::vector<double> losses;
  for (std::size_t step = 0; step < kCheckedSteps; ++step) {
    plain_losses.push_back(plain_loss(training.parameters(), config.batches[step]));
    losses.push_back(training.step().item<double>());
    require_all_close(text("the loss of step ", step), br::tensor({losses[step]}),
                      br::tensor({plain_losses[step]}),
                      loss_tolerance(config, plain_losses[0] - plain_losses[step]));
  }
  const auto trained = checksums_of(training.parameters()).to_vector<double>();
  if (trained == untrained.to_vector<double>()) throw WrongAnswer("wrong answer: no weight has changed");

  auto next = answer.begin();
  for (const Pass& pass : passes_on(config.device)) {
    if ((next++)->to_vector<double>() != losses || (next++)->to_vector<double>() != trained) {
      throw WrongAnswer(
          text("wrong answer: the ", pass.name, " pass does not repeat the bits of an eager run"));
    }
  }
}

struct WeightCounts {
  std::size_t weights = 0, weight_bytes = 0, gradient_bytes = 0;
};

// The trainer drops its gradients within a step, so they are counted on a model without a trainer.
WeightCounts count_weights(const TrainingConfig& config) {
  const lm::Model model = config.new_model();
  br::sum(model.logits(config.batches[0].inputs)).backward();
  WeightCounts counts;
  for (const br::Tensor& parameter : model.parameters()) {
    counts.weights += parameter.numel();
    counts.weight_bytes += bytes_of(parameter).size();
    counts.gradient_bytes += bytes_of(parameter.grad()).size();
  }
  return counts;
}

// The other passes are idle meanwhile, so any rise in live bytes is this one's.
Call prepare(const TrainingConfig& config, const Pass& pass, const WeightCounts& counts) {
  const std::size_t others = br::memory_stats(config.device).live_bytes;
  br::reset_peak_memory(config.device);
  const auto training = std::make_shared<TrainingRun>(config, pass);
  const std::size_t at_rest = br::memory_stats(config.device).live_bytes;
  for (std::size_t step = 0; step < kCheckedSteps; ++step) training->step();
  return {.name = pass.name,
          .run = [training] { training->step(); },
          .memory = Memory{.peak = br::memory_stats(config.device).peak_bytes - others,
                           .state = at_rest - others,
                           .gradients = counts.gradient_bytes}};
}

// Forward, dgrad and wgrad of each weight matrix, with all layers and experts stacked along M.
std::vector<Gemm> dense_gemms(const TrainingConfig& config) {
  std::vector<Gemm> gemms;
  const auto add = [&](std::int64_t rows, std::int64_t k, std::int64_t n) {
    const br::Options data{.dtype = config.dtype, .device = config.device};
    const br::Tensor x = br::randn({rows, k}, data);
    const br::Tensor matrix = br::randn({k, n}, data);
    const br::Tensor dy = br::randn({rows, n}, data);
    gemms.insert(gemms.end(), {{x, matrix, config.dtype},
                               {dy, matrix.transpose(0, 1), config.dtype},
                               {x.transpose(0, 1), dy, config.dtype}});
  };
  const lm::Size& size = config.size;
  const std::int64_t tokens = size.batch * size.length;
  add(size.layers * tokens, size.width, size.width);
  add(size.layers * tokens, size.width, size.experts);
  add(size.layers * tokens * 2, size.width, size.hidden);
  add(size.layers * tokens * 2, size.hidden, size.width);
  add(tokens, size.width, lm::kVocabulary);
  return gemms;
}

Work work_of(const std::vector<Gemm>& gemms) {
  Work work{.unit = Work::Unit::flop};
  for (const Gemm& problem : gemms) {
    work.amount += 2 * static_cast<double>(problem.a.numel() * problem.b.size(1));
  }
  return work;
}

// AdamW reads the gradients, reads and writes three floats a weight, and writes a 16-bit model's own copy.
// Buffers far larger than any cache stand in for these, as often as it takes.
Call gemms_and_optimizer(const TrainingConfig& config, const std::vector<Gemm>& gemms,
                         const WeightCounts& counts, Machine& machine) {
  const std::size_t floats = 3 * sizeof(float) * counts.weights;
  const std::size_t chunks = (floats / (std::size_t{512} << 20U)) + 1;
  const auto chunk_of = [&](std::size_t bytes) {
    return br::zeros({static_cast<std::int64_t>(bytes / chunks)}, {.dtype = br::u8, .device = config.device});
  };
  const Traffic traffic{.read = chunk_of(floats + counts.gradient_bytes),
                        .written = chunk_of(floats + (config.dtype == br::f32 ? 0 : counts.weight_bytes))};
  return {"parts", [gemms, traffic, chunks, &machine] {
            for (std::size_t i = 0; i < chunks; ++i) machine.read_write(traffic);
            for (const Gemm& problem : gemms) machine.gemm(problem);
          }};
}

Fixture set_up(const Case& c, Machine& machine) {
  const lm::Size size = size_of(c.shape);
  const TrainingConfig config{.size = size,
                              .dtype = c.dtype,
                              .device = machine.device(),
                              .weights_seed = draw_between(0, std::numeric_limits<std::int32_t>::max()),
                              .batches = draw_batches(size.batch, size.length, machine.device())};
  const WeightCounts counts = count_weights(config);
  std::vector<Call> passes;
  for (const Pass& pass : passes_on(config.device)) passes.push_back(prepare(config, pass, counts));
  const std::vector<Gemm> gemms = dense_gemms(config);
  return {.answer = [config] { return first_steps(config); },
          .check = [config](const br::Tensors& answer) { check(config, answer); },
          .passes = passes,
          .floors = {gemms_and_optimizer(config, gemms, counts, machine)},
          .work = work_of(gemms)};
}

std::string why_invalid(const Case& c) {
  return size_of(c.shape).experts < 2 ? "there must be two experts for each token to go to" : "";
}

}  // namespace

Benchmark step_benchmark() {
  return {.name = "step",
          .summary = "A training step of the language model, optimizer included",
          .axes = {"width", "layers", "experts", "hidden", "batch", "length"},
          .variants = {"words"},
          .default_variants = {"words"},
          .default_gpu_dtypes = {br::bf16},
          .workloads = {{"small", shape_of("small")},
                        {"large", shape_of("large")},
                        {"tiny", shape_of("tiny"), Workload::SizedFor::cpu}},
          .set_up = set_up,
          .why_invalid = why_invalid};
}

}  // namespace bench

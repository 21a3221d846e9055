#include <backreel/backreel.h>

#include <limits>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/phrases.h"
#include "bench/ops/step_plain_loss.h"
#include "examples/train_language_model/trainer.h"

namespace bench {
namespace {

// With a graph, the first step records it and the others replay it.
constexpr std::size_t kFewSteps = 3;

Sizes shape_of(const std::string& size_name) {
  const lm::Size size = lm::named_sizes().at(size_name);
  return {size.width, size.layers, size.experts, size.hidden, size.batch, size.length};
}

// The run has no end, so after its warm-up the rate stays where it is, however many steps are timed.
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
struct Lesson {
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

// A model and a trainer of its own, which take the batches in turn.
class Learner {
 public:
  Learner(const Lesson& lesson, const Pass& pass)
      : batches_(lesson.batches),
        model_(lesson.new_model()),
        trainer_(model_, lesson.size, {}, pass.method) {}

  br::Tensor step() {
    const Batch& batch = batches_[steps_done_++ % batches_.size()];
    return trainer_.learn(batch.inputs, batch.targets);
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
br::Tensors first_steps(const Lesson& lesson) {
  br::Tensors answer;
  for (const Pass& pass : passes_on(lesson.device)) {
    Learner learner(lesson, pass);
    std::vector<double> losses(kFewSteps);
    for (double& loss : losses) loss = learner.step().item<double>();
    answer.insert(answer.end(), {br::tensor(losses), checksums_of(learner.parameters())});
  }
  return answer;
}

// Beyond rounding, a near tie may send a token to another expert: seldom in f32, but in 16 bits for a share
// of all tokens. At random weights their errors cancel. Once experts have learnt, each costs a part of that.
br::Tolerance loss_tolerance(const Lesson& lesson, double learnt) {
  const auto tokens = static_cast<double>(lesson.size.batch * lesson.size.length);
  if (lesson.dtype == br::f32) return {.atol = 1e-5 + (0.25 / tokens)};
  return {.atol = 1e-2 + (0.5 / std::sqrt(tokens)) + (0.05 * std::abs(learnt))};
}

// Follows an eager learner with the plain loss, and holds every pass to that learner's bits.
void check(const Lesson& lesson, const br::Tensors& answer) {
  Learner learner(lesson, kEager);
  const br::Tensor untrained = checksums_of(learner.parameters());
  std::vector<double> plain_losses;
  std::vector<double> losses;
  for (std::size_t step = 0; step < kFewSteps; ++step) {
    plain_losses.push_back(plain_loss(learner.parameters(), lesson.batches[step]));
    losses.push_back(learner.step().item<double>());
    require_all_close(text("the loss of step ", step), br::tensor({losses[step]}),
                      br::tensor({plain_losses[step]}),
                      loss_tolerance(lesson, plain_losses[0] - plain_losses[step]));
  }
  const auto trained = checksums_of(learner.parameters()).to_vector<double>();
  if (trained == untrained.to_vector<double>()) throw WrongAnswer("wrong answer: no weight has changed");

  auto next = answer.begin();
  for (const Pass& pass : passes_on(lesson.device)) {
    if ((next++)->to_vector<double>() != losses || (next++)->to_vector<double>() != trained) {
      throw WrongAnswer(
          text("wrong answer: the ", pass.name, " pass does not repeat the bits of an eager run"));
    }
  }
}

struct WeightCounts {
  std::size_t weights = 0, weight_bytes = 0, gradient_bytes = 0;
};

// The trainer drops its gradients within a step, so they are counted on a model that has none.
WeightCounts count_weights(const Lesson& lesson) {
  const lm::Model model = lesson.new_model();
  br::sum(model.logits(lesson.batches[0].inputs)).backward();
  WeightCounts counts;
  for (const br::Tensor& parameter : model.parameters()) {
    counts.weights += parameter.numel();
    counts.weight_bytes += bytes_of(parameter).size();
    counts.gradient_bytes += bytes_of(parameter.grad()).size();
  }
  return counts;
}

// The other learners are idle meanwhile, so all that is added to the live bytes is this one's.
Call prepare(const Lesson& lesson, const Pass& pass, const WeightCounts& counts) {
  const std::size_t others = br::memory_stats(lesson.device).live_bytes;
  br::reset_peak_memory(lesson.device);
  const auto learner = std::make_shared<Learner>(lesson, pass);
  const std::size_t at_rest = br::memory_stats(lesson.device).live_bytes;
  for (std::size_t step = 0; step < kFewSteps; ++step) learner->step();
  return {.name = pass.name,
          .run = [learner] { learner->step(); },
          .memory = Memory{.peak = br::memory_stats(lesson.device).peak_bytes - others,
                           .state = at_rest - others,
                           .gradients = counts.gradient_bytes}};
}

// Each matrix's forward product and its two gradients, with all layers and experts as the rows of one.
std::vector<Product> dense_products(const Lesson& lesson) {
  std::vector<Product> products;
  const auto add = [&](std::int64_t rows, std::int64_t k, std::int64_t n) {
    const br::Options data{.dtype = lesson.dtype, .device = lesson.device};
    const br::Tensor x = br::randn({rows, k}, data);
    const br::Tensor matrix = br::randn({k, n}, data);
    const br::Tensor dy = br::randn({rows, n}, data);
    products.insert(products.end(), {{x, matrix, lesson.dtype},
                                     {dy, matrix.transpose(0, 1), lesson.dtype},
                                     {x.transpose(0, 1), dy, lesson.dtype}});
  };
  const lm::Size& size = lesson.size;
  const std::int64_t tokens = size.batch * size.length;
  add(size.layers * tokens, size.width, size.width);
  add(size.layers * tokens, size.width, size.experts);
  add(size.layers * tokens * 2, size.width, size.hidden);
  add(size.layers * tokens * 2, size.hidden, size.width);
  add(tokens, size.width, lm::kVocabulary);
  return products;
}

Work work_of(const std::vector<Product>& products) {
  Work work{.unit = Work::Unit::flop};
  for (const Product& product : products) {
    work.amount += 2 * static_cast<double>(product.left.numel() * product.right.size(1));
  }
  return work;
}

// AdamW reads the gradients, reads and writes three floats a weight, and writes a 16-bit model's own copy.
// Buffers far larger than any cache stand in for these, as often as it takes.
Call products_and_optimizer(const Lesson& lesson, const std::vector<Product>& products,
                            const WeightCounts& counts, Machine& machine) {
  const std::size_t floats = 3 * sizeof(float) * counts.weights;
  const std::size_t pieces = (floats / (std::size_t{512} << 20U)) + 1;
  const auto piece_of = [&](std::size_t bytes) {
    return br::zeros({static_cast<std::int64_t>(bytes / pieces)}, {.dtype = br::u8, .device = lesson.device});
  };
  const Traffic traffic{.read = piece_of(floats + counts.gradient_bytes),
                        .written = piece_of(floats + (lesson.dtype == br::f32 ? 0 : counts.weight_bytes))};
  return {"parts", [products, traffic, pieces, &machine] {
            for (std::size_t i = 0; i < pieces; ++i) machine.stream(traffic);
            for (const Product& product : products) machine.multiply(product);
          }};
}

GradcheckRunner set_up(const Case& c, Machine& machine) {
  const lm::Size size = size_of(c.shape);
  const Lesson lesson{.size = size,
                      .dtype = c.dtype,
                      .device = machine.device(),
                      .weights_seed = draw_between(0, std::numeric_limits<std::int32_t>::max()),
                      .batches = draw_batches(size.batch, size.length, machine.device())};
  const WeightCounts counts = count_weights(lesson);
  std::vector<Call> passes;
  for (const Pass& pass : passes_on(lesson.device)) passes.push_back(prepare(lesson, pass, counts));
  const std::vector<Product> products = dense_products(lesson);
  return {.answer = [lesson] { return first_steps(lesson); },
          .check = [lesson](const br::Tensors& answer) { check(lesson, answer); },
          .passes = passes,
          .floors = {products_and_optimizer(lesson, products, counts, machine)},
          .work = work_of(products)};
}

std::string objection(const Case& c) {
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
          .objection = objection};
}

}  // namespace bench

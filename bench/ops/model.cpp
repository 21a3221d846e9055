#include <limits>
#include <memory>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/harness/format.h"
#include "bench/harness/resident.h"
#include "bench/ops/layer.h"
#include "bench/ops/model_plain.h"
#include "examples/published_model/decoder.h"
#include "examples/published_model/trainer.h"
#include "examples/published_model/weights.h"

namespace bench {
namespace {

using published::Config;
using published::Decoder;
using published::Model;
using published::Trainer;

enum Axis : std::uint8_t {
  kClasses,
  kWidth,
  kLayers,
  kHeads,
  kGroups,
  kHidden,
  kExperts,
  kChoices,
  kBatch,
  kLength
};

// Without a config, what the sizes leave open is SmolLM2's for one expert, and Granite's for more.
Config config_of(const Case& c) {
  using published::Purpose;
  if (!c.config.empty()) {
    return published::read_config(c.config,
                                  c.variant == "finetune" ? Purpose::training : Purpose::generation);
  }
  const Sizes& shape = c.shape;
  const bool is_granite = shape[kExperts] > 1;
  const std::int64_t head_width = shape[kWidth] / shape[kHeads];
  Config config{.vocabulary = shape[kClasses],
                .width = shape[kWidth],
                .layers = shape[kLayers],
                .heads = shape[kHeads],
                .kv_heads = shape[kGroups],
                .head_width = head_width,
                .hidden = shape[kHidden],
                .tied_head = true,
                .norm_eps = is_granite ? 1e-6 : 1e-5,
                .rope_frequencies = published::rope_frequencies(is_granite ? 1.5e6 : 1e5, head_width),
                .pad_token = is_granite ? 0 : 2};
  if (!is_granite) return config;
  config.experts = shape[kExperts];
  config.choices = shape[kChoices];
  config.attention_scale = 1.0 / 64;
  config.embedding_multiplier = 12;
  config.residual_multiplier = 0.22;
  config.logits_scaling = 6;
  return config;
}

Sizes shape_from_config(const Case& c) {
  const Config config = config_of(c);
  return {config.vocabulary,
          config.width,
          config.layers,
          config.heads,
          config.kv_heads,
          config.hidden,
          std::max<std::int64_t>(config.experts, 1),
          config.choices,
          c.shape[0],
          c.shape[1]};
}

// The multiply-adds of a token's forward pass through one layer, if it sees so many keys.
double layer_work(const Config& c, double keys) {
  const std::int64_t rows =
      (2 * (c.heads + c.kv_heads) * c.head_width) + c.experts + (3 * c.choices * c.hidden);
  return (static_cast<double>(c.width) * static_cast<double>(rows)) +
         (2 * keys * static_cast<double>(c.heads * c.head_width));
}

// One GEMM for each layer: a single one would need far more memory than the model.
Call dense_floor(double multiply_adds, const Case& c, Machine& machine) {
  const std::int64_t layers = c.shape[kLayers];
  const Call share = cube_floor(multiply_adds / static_cast<double>(layers), c.dtype, machine);
  return {share.name, [share, layers] {
            for (std::int64_t i = 0; i < layers; ++i) share.run();
          }};
}

// A prompt, and the tokens that follow it. They are drawn beforehand: a model with random weights would
// choose one token again and again, and with it the same experts.
class Generation {
 public:
  Generation(const Case& c, br::Device device, std::int64_t following)
      : model_(config_of(c), published::random_weights({.dtype = c.dtype, .device = device})),
        prompt_length_(c.shape[kLength]),
        tokens_(br::randint(0, c.shape[kClasses], {prompt_length_ + following}).to_vector<std::int32_t>()) {}

  const Model& model() const { return model_; }

  std::int32_t read_prompt() {
    decoder_ = nullptr;  // So that the new cache reuses its memory.
    decoder_ = std::make_unique<Decoder>(model_, std::ssize(tokens_));
    fed_ = prompt_length_;
    return decoder_->feed(std::span(tokens_).first(fed_));
  }

  // When the tokens run out it starts again, which a median does not see.
  std::int32_t decode() {
    if (!decoder_ || fed_ == std::ssize(tokens_)) read_prompt();
    return decoder_->feed(std::span(tokens_).subspan(fed_++, 1));
  }

  // The tokens that the decoder chooses first, and the logits that the same calls of the model give.
  br::Tensors answer() {
    std::vector<std::int32_t> chosen{read_prompt()};
    while (fed_ < checked_tokens().numel()) chosen.push_back(decode());

    published::Cache cache = model_.new_cache(std::ssize(tokens_));
    const br::Tensor tokens = checked_tokens().unsqueeze(0);
    br::Tensors logits(1);
    for (const br::Tensor& chunk : br::split(tokens.slice(1, 0, prompt_length_), Decoder::kChunk, 1)) {
      logits[0] = model_.next_logits(chunk, cache);
    }
    for (std::int64_t i = prompt_length_; i < tokens.size(1); ++i) {
      logits.push_back(model_.next_logits(tokens.slice(1, i, i + 1), cache));
    }
    return {br::tensor(chosen), br::stack(logits)};
  }

  void check(const br::Tensors& answer) const {
    const br::Tensor& logits = answer[1];
    // Roundings add up over the layers, and a near tie may send a token to another expert.
    constexpr double kSlack = 8;
    require_near("the logits", logits, plain_logits(model_, checked_tokens(), logits.size(0)), kSlack);
    require_all_close("the tokens", answer[0], br::argmax(logits, 1).to(br::Device::cpu()), {.atol = 0});
  }

 private:
  // On a GPU the first token after the prompt captures a graph, and the others replay it.
  br::Tensor checked_tokens() const { return br::tensor(tokens_).slice(0, 0, prompt_length_ + 3); }

  Model model_;
  std::int64_t prompt_length_, fed_ = 0;
  std::vector<std::int32_t> tokens_;
  std::unique_ptr<Decoder> decoder_;
};

Fixture checked_by(const std::shared_ptr<Generation>& generation, const Call& pass, const Call& floor,
                   Work work) {
  return {.answer = [generation] { return generation->answer(); },
          .check = [generation](const br::Tensors& answer) { generation->check(answer); },
          .passes = {pass},
          .floors = {floor},
          .work = work};
}

Fixture set_up_decode(const Case& c, Machine& machine) {
  constexpr std::int64_t kFollowing = 128;
  const auto generation = std::make_shared<Generation>(c, machine.device(), kFollowing);
  std::int64_t bytes = 0;
  for (const auto& [name, weight] : generation->model().weights()) {
    // Of an embedding that is not the head too, a token reads one row.
    if (name == "model.embed_tokens.weight" && !generation->model().config().tied_head) continue;
    const std::int64_t all = std::ssize(bytes_of(weight));
    bytes += weight.dim() == 3 ? all / c.shape[kExperts] * c.shape[kChoices] : all;
  }
  const Traffic traffic{.read = br::ones({bytes}, {.dtype = br::u8, .device = machine.device()})};
  return checked_by(generation, {"token", [generation] { generation->decode(); }},
                    {"read", [traffic, &machine] { machine.read_write(traffic); }},
                    {static_cast<double>(bytes), Work::Unit::byte});
}

Fixture set_up_prompt(const Case& c, Machine& machine) {
  const auto generation = std::make_shared<Generation>(c, machine.device(), 0);
  const Config& config = generation->model().config();
  const auto length = static_cast<double>(c.shape[kLength]);
  // Of the last layer only the keys and values are needed for every token.
  const double each = (static_cast<double>(config.layers - 1) * layer_work(config, (length + 1) / 2)) +
                      static_cast<double>(2 * config.kv_heads * config.head_width * config.width);
  const double work = (length * each) + static_cast<double>(config.vocabulary * config.width);
  return checked_by(generation, {"forward", [generation] { generation->read_prompt(); }},
                    dense_floor(work, c, machine), {2 * work, Work::Unit::flop});
}

// What it takes to make the same model again, and its batches [count, batch, length + 1].
struct TrainingData {
  Config config;
  br::Options weights;
  std::int64_t seed;
  br::Tensor batches;

  Model new_model() const {
    br::manual_seed(seed);
    return {config, published::random_weights(weights)};
  }
};

struct Training {
  Training(const TrainingData& data, std::int64_t steps)
      : batches(data.batches), model(data.new_model()), trainer(model, {.steps = steps}) {}

  double step(std::int64_t batch) {
    return trainer.step(batches.select(0, batch % batches.size(0))).item<double>();
  }

  br::Tensor batches;
  Model model;
  Trainer trainer;
};

// Both are on one batch, so the second loss shows what the first update did.
constexpr std::int64_t kCheckedSteps = 2;

br::Tensors first_losses(const TrainingData& data) {
  Training training(data, kCheckedSteps);
  return {br::tensor({training.step(0), training.step(0)})};
}

void check_losses(const TrainingData& data, const br::Tensor& losses) {
  Training training(data, kCheckedSteps);
  const double before = plain_loss(training.model, data.batches.select(0, 0));
  training.step(0);
  const double after = plain_loss(training.model, data.batches.select(0, 0));
  if (!(after < before)) throw WrongAnswer("wrong answer: a step does not lower its batch's loss");
  const double limit = data.weights.dtype == br::f32 ? 1e-4 : 1e-2 + (0.05 * (before - after));
  require_all_close("the losses", losses, br::tensor({before, after}), {.atol = limit});
}

Fixture set_up_finetune(const Case& c, Machine& machine) {
  constexpr std::int64_t kBatches = 16;
  // The learning rate hardly leaves zero, so the routing stays even however many steps are timed.
  constexpr std::int64_t kSteps = 1'000'000'000;
  const br::Device device = machine.device();
  const TrainingData data{
      .config = config_of(c),
      .weights = {.dtype = c.dtype, .device = device},
      .seed = draw_between(0, std::numeric_limits<std::int32_t>::max()),
      .batches = br::randint(0, c.shape[kClasses], {kBatches, c.shape[kBatch], c.shape[kLength] + 1},
                             {.device = device})};

  reset_peak_resident_bytes();
  br::reset_peak_memory(device);
  const std::size_t resident_before = peak_resident_bytes();
  const std::size_t live_before = br::memory_stats(device).live_bytes;
  const auto training = std::make_shared<std::optional<Training>>();
  Call pass{"step", [=] {
              Training& run = *training ? **training : training->emplace(data, kSteps);
              run.step(run.trainer.state().step);
            }};
  for (std::int64_t step = 0; step < kCheckedSteps; ++step) pass.run();
  const std::size_t live = br::memory_stats(device).peak_bytes - live_before;
  pass.memory = Memory{.peak = device.is_cpu() ? peak_resident_bytes() : live};
  *training = std::nullopt;  // The check needs its memory. The warm-up makes it again.
  const std::string note = text("resident, ", resident_before >> 20U, " MiB before the model and ",
                                live >> 20U, " in live tensors");

  const auto length = static_cast<double>(c.shape[kLength]);
  const double each = (static_cast<double>(data.config.layers) * layer_work(data.config, (length + 1) / 2)) +
                      static_cast<double>(data.config.vocabulary * data.config.width);
  const double work = 3 * static_cast<double>(c.shape[kBatch]) * length * each;
  return {.answer = [data] { return first_losses(data); },
          .check = [data](const br::Tensors& answer) { check_losses(data, answer[0]); },
          .passes = {pass},
          .floors = {dense_floor(work, c, machine)},
          .work = {2 * work, Work::Unit::flop},
          .note = device.is_cpu() ? note : ""};
}

Fixture set_up(const Case& c, Machine& machine) {
  if (c.variant == "decode") return set_up_decode(c, machine);
  return c.variant == "prompt" ? set_up_prompt(c, machine) : set_up_finetune(c, machine);
}

std::string why_invalid(const Case& c) {
  const Sizes& shape = c.shape;
  const bool heads_fit = !c.config.empty() || shape[kWidth] % (2 * shape[kHeads]) == 0;
  if (!heads_fit) return "the heads must be of an even width";
  if (shape[kHeads] % shape[kGroups] != 0) return "the groups must divide the heads";
  if (shape[kChoices] > shape[kExperts]) return "the choices must not exceed the experts";
  return shape[kBatch] > 1 && c.variant != "finetune" ? "only finetune takes a batch of more than 1" : "";
}

Sizes smollm(std::int64_t length) { return {49152, 576, 30, 9, 3, 1536, 1, 1, 1, length}; }
Sizes granite(std::int64_t batch, std::int64_t length) {
  return {49155, 1024, 24, 16, 8, 512, 32, 8, batch, length};
}

}  // namespace

Benchmark model_benchmark() {
  constexpr auto kCpu = Workload::SizedFor::cpu;
  constexpr auto kOnRequest = Workload::SizedFor::on_request;
  const Names variants{"decode", "prompt", "finetune"};
  return {.name = "model",
          .summary = "A published model with random weights, as generate and finetune run it",
          .axes = {"classes", "width", "layers", "heads", "groups", "hidden", "experts", "choices", "batch",
                   "length"},
          .variants = variants,
          .default_variants = variants,
          .default_gpu_dtypes = {br::bf16},
          .workloads = {{"odd", {50257, 840, 7, 15, 5, 1001, 7, 3, 1, 1531}},
                        {"granite-decode", granite(1, 1024), kOnRequest, {"decode"}},
                        {"granite-step", granite(8, 2048), kOnRequest, {"finetune"}},
                        {"cpu-smollm-decode", smollm(32), kCpu, {"decode"}, {br::f32, br::bf16}},
                        {"cpu-granite-decode", granite(1, 32), kOnRequest, {"decode"}, {br::f32, br::bf16}},
                        {"cpu-smollm-prompt", smollm(2048), kOnRequest, {"prompt"}},
                        {"cpu-smollm-step", smollm(1024), kOnRequest, {"finetune"}},
                        {"cpu-odd", {10007, 280, 5, 5, 1, 333, 7, 3, 1, 301}, kCpu},
                        {"tiny", {37, 16, 2, 2, 1, 24, 1, 1, 1, 7}, kOnRequest}},
          .set_up = set_up,
          .why_invalid = why_invalid,
          .shape_from_config = shape_from_config};
}

}  // namespace bench

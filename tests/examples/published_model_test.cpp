#include <cmath>
#include <filesystem>

#include "examples/published_model/decoder.h"
#include "examples/published_model/tokens.h"
#include "tests/examples/published/answers.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

// The models and the answers come from transformers, by published/make_models.py.
namespace backreel::testing {
namespace {

namespace fs = std::filesystem;
using namespace published;

const fs::path kSamples = BACKREEL_PUBLISHED_SAMPLES;
const std::array<std::string, 2> kModels{"llama", "granite"};

TensorMap case_of(const std::string& model, const std::string& kind) {
  return load_safetensors(kSamples / "cases" / (model + "_" + kind + ".safetensors"));
}

void expect_answers(const TensorMap& actual, const TensorMap& expected, double tolerance) {
  CHECK(std::ssize(actual) == std::ranges::count_if(expected, [](const auto& entry) {
          return entry.first.starts_with("answer/");
        }));
  for (const auto& answer : actual) {
    INFO(answer.first);
    CHECK_NOTHROW(
        assert_close(answer.second, expected.at("answer/" + answer.first), {.rtol = 0, .atol = tolerance}));
  }
}

Tensor logits_after(const Model& model, const Tensor& tokens) {
  Cache cache = model.new_cache(tokens.numel());
  return model.next_logits(tokens.unsqueeze(0), cache);
}

std::string failure_of(const std::function<void()>& call) try {
  call();
  return "nothing was thrown";
} catch (const std::exception& error) {
  return error.what();
}

// A copy of a sample, to change.
class Copy {
 public:
  explicit Copy(const std::string& model) { fs::copy(kSamples / model, folder_.path()); }

  std::string operator/(const std::string& name) const { return folder_ / name; }
  Copy& with(const std::string& from, const std::string& to, const std::string& file = "config.json") {
    std::string text = read_bytes(folder_ / file);
    REQUIRE(text.find(from) != std::string::npos);
    write_bytes(folder_ / file, text.replace(text.find(from), from.size(), to));
    return *this;
  }
  Copy& with_weights(const std::function<void(TensorMap&)>& change) {
    TensorMap weights = load_safetensors(folder_.path());
    change(weights);
    save_safetensors(folder_ / "model.safetensors", weights);
    return *this;
  }

  Config config(Purpose purpose = Purpose::generation) const { return read_config(folder_.path(), purpose); }
  Model load(Purpose purpose = Purpose::generation) const {
    return WeightFiles(folder_.path()).load(config(purpose), f32, Device::cpu());
  }
  std::string failure(Purpose purpose = Purpose::generation) const {
    return failure_of([&] { load(purpose); });
  }

 private:
  TemporaryFolder folder_;
};

DEVICE_TEST("published: logits and greedy tokens are transformers'") {
  for (const std::string& name : kModels) {
    INFO(name);
    const TensorMap sample = case_of(name, "generation");
    const Model model = model_for(kSamples / name, sample, f32, device);
    expect_answers(generation_answers(model, sample), sample, 1e-4);
    for (const std::string number : {"0", "1", "2"}) {
      const auto prompt = sample.at("prompt/" + number).to_vector<int32_t>();
      const auto expected = sample.at("answer/greedy/" + number).to_vector<int32_t>();
      Decoder decoder(model, std::ssize(prompt) + std::ssize(expected) - 1);
      std::vector<int32_t> tokens{decoder.feed(prompt)};
      while (tokens.size() < expected.size()) tokens.push_back(decoder.feed({&tokens.back(), 1}));
      CHECK(tokens == expected);
      EXPECT_ERROR(decoder.feed({&tokens.back(), 1}), "lengths[0] is");
    }
  }
}

DEVICE_TEST("published: other dtypes give nearly the same logits") {
  for (const std::string& name : kModels) {
    const TensorMap sample = case_of(name, "generation");
    for (const auto& [dtype, limit] : {std::pair{f16, 0.01}, {bf16, 0.08}, {f64, 1e-5}}) {
      const Tensor logits =
          logits_after(model_for(kSamples / name, sample, dtype, device), sample.at("prompt/1"));
      CHECK(logits.dtype() == dtype);
      CHECK(error_ratio(logits, sample.at("answer/logits/1").select(0, 0)) < limit);
    }
  }
}

DEVICE_TEST("published: a prompt in chunks is the prompt in one piece") {
  const Model model = model_for(kSamples / "llama", {}, f32, device);
  const Tensor prompt = randint(0, 400, {Decoder::kChunk + 3});
  const Tensor whole = logits_after(model, prompt);
  Cache cache = model.new_cache(prompt.numel());
  model.next_logits(prompt.slice(0, 0, -70).unsqueeze(0), cache);
  assert_close(model.next_logits(prompt.slice(0, -70).unsqueeze(0), cache), whole, {.atol = 1e-4});

  Decoder decoder(model, prompt.numel());
  const int32_t token = decoder.feed(prompt.to_vector<int32_t>());
  CHECK(token == argmax(whole).item<int32_t>());
  EXPECT_ERROR(decoder.feed({&token, 1}), "lengths[0] is " + std::to_string(prompt.numel()));
}

DEVICE_TEST("published: twenty steps give PyTorch's losses and model, in full and with LoRA") {
  for (const std::string& name : kModels) {
    for (const std::string kind : {"full", "lora"}) {
      INFO(name, " ", kind);
      const TensorMap sample = case_of(name, kind);
      Model model = model_for(kSamples / name, sample, f32, device);
      const TensorMap answers = training_answers(model, sample);
      expect_answers(answers, sample, 2e-4);
      Model again = model_for(kSamples / name, sample, f32, device);
      expect_same_tensors(training_answers(again, sample, true), answers);
    }
  }
}

DEVICE_TEST("published: updates too small for bf16 are kept") {
  const TensorMap sample = case_of("llama", "full");
  const Model narrow = model_for(kSamples / "llama", sample, bf16, device);
  Trainer trainer(narrow, {.lr = 1e-5});
  trainer.step(sample.at("windows").select(0, 0));
  const TemporaryFile checkpoint;
  save_checkpoint(checkpoint.path(), trainer.state());

  const Model wide = model_for(kSamples / "llama", sample, f32, Device::cpu());
  const Tensor& gain = wide.weights().at("model.norm.weight");
  const Tensor before = gain.clone();
  load_trained(checkpoint.path(), wide);
  expect_exact(narrow.weights().at("model.norm.weight"), before);
  // Adam's first step is the learning rate.
  assert_close(abs(gain - before), full(gain.shape(), 1e-5), {.atol = 3e-7});
}

DEVICE_TEST("published: training in bf16 keeps the low bits of f32 weights, with LoRA too") {
  const Config config = read_config(kSamples / "granite", Purpose::training);
  const TensorMap exact = Model(config, random_weights({})).weights();
  const auto model_in = [&](DType dtype, Device where, int64_t rank) {
    const auto copy = [&](const std::string& name, const Shape&) {
      return exact.at(name).to(where).to(dtype).clone();
    };
    return Model(config, copy, rank);
  };
  for (const int64_t rank : {0, 2}) {
    const Model narrow = model_in(bf16, device, rank);
    Trainer trainer(narrow, {.lr = 1e-9});
    trainer.step(randint(0, 400, {2, 9}));
    const TemporaryFile checkpoint;
    save_checkpoint(checkpoint.path(), trainer.state());

    const Model wide = model_in(f32, Device::cpu(), rank);
    load_trained(checkpoint.path(), wide);
    for (const auto& [name, parameter] : wide.weights()) {
      assert_close(parameter, exact.at(name), {.rtol = 0, .atol = 1e-8});
    }
    if (rank == 0) continue;
    for (const auto& [name, adapter] : wide.parameters()) {
      assert_close(adapter, narrow.parameters().at(name).to(Device::cpu()).to(f32),
                   {.rtol = 0, .atol = 1e-8});
    }
  }
}

DEVICE_TEST("published: a step whose gradient is not finite is named, with advice") {
  const Model model = model_for(kSamples / "llama", {}, f32, device);
  Trainer trainer(model, {.steps = 2});
  const Tensor windows = randint(0, 400, {2, 9});
  CHECK(std::isfinite(trainer.step_and_wait(windows)));
  model.weights().at("model.norm.weight").detach().fill_(kNan);
  EXPECT_ERROR(trainer.step_and_wait(windows), "step 2 failed (AdamW");
}

DEVICE_TEST("published: the held-out loss counts each target once") {
  const Model model = model_for(kSamples / "granite", {}, f32, device);
  const Tensor tokens = randint(0, 400, {8});
  double total = 0;
  for (int64_t i = 1; i < 8; ++i) {
    const Tensor logits = logits_after(model, tokens.slice(0, (i - 1) / 3 * 3, i));
    total += cross_entropy(logits.unsqueeze(0), tokens.slice(0, i, i + 1)).item<double>();
  }
  CHECK(mean_loss(model, tokens, 3) == doctest::Approx(total / 7));
}

DEVICE_TEST("published: sampling follows the temperature, within the top p") {
  const Tensor logits = log(floats({0.1, 0.5, 0, 0.25, 0.15}, {5}, device));
  const auto expect_shares = [&](const Sampling& sampling, const std::vector<double>& expected) {
    constexpr int kDraws = 2000;
    Tensors draws(kDraws);
    for (Tensor& draw : draws) draw = choose_token(logits, sampling);
    const auto tokens = cat(draws).to_vector<size_t>();
    for (size_t token = 0; token < expected.size(); ++token) {
      const double share = static_cast<double>(std::ranges::count(tokens, token)) / kDraws;
      CHECK(std::abs(share - expected[token]) <= (expected[token] > 0 ? 0.035 : 0));
    }
  };
  expect_shares({.temperature = 1}, {0.1, 0.5, 0, 0.25, 0.15});
  expect_shares({.temperature = 0.5}, {0.029, 0.725, 0, 0.181, 0.065});
  expect_shares({.temperature = 1, .top_p = 0.7}, {0, 0.667, 0, 0.333, 0});
  expect_shares({.temperature = 1000, .top_p = 1e-9}, {0, 1, 0, 0, 0});
  expect_shares({.temperature = 1e-320}, {0, 1, 0, 0, 0});
  for (const double temperature : {0, 1}) {
    for (const double bad : {kNan, kInf, -kInf}) {
      expect_values(choose_token(floats({-kInf, bad, -kInf}, {3}, device), {.temperature = temperature}),
                    {-1});
    }
  }
}

DEVICE_TEST("published: a captured step samples what an eager one does") {
  const Model model = model_for(kSamples / "granite", {}, bf16, device);
  const auto sample = [&](bool captures) {
    Cache cache = model.new_cache(10);
    Function step = [&](const Tensors& token) {
      return choose_token(model.next_logits(token[0].unsqueeze(0), cache), {.temperature = 1, .top_p = 0.9});
    };
    if (captures) step = capture(device, step);
    manual_seed(1);
    Tensors tokens{integers({5}, device)};
    while (tokens.size() <= 10) tokens.push_back(step({tokens.back()}));
    return cat(tokens);
  };
  expect_same_bits(sample(true), sample(false));
}

DEVICE_TEST("published: a model can be built from tensors, and logits that overflow are an error") {
  const Config config = read_config(kSamples / "granite", Purpose::generation);
  const Model random(config, random_weights({.device = device}));
  TensorMap weights = random.weights();
  const Tensor prompt = arange(5);
  expect_same_bits(logits_after(Model(config, weights_from(weights)), prompt), logits_after(random, prompt));

  weights.at("model.norm.weight").fill_(kInf);
  for (const double temperature : {0, 1}) {
    Decoder decoder(random, 5, {.temperature = temperature});
    expect_contains(failure_of([&] { decoder.feed(prompt.to_vector<int32_t>()); }), "logits are not finite");
  }
  weights.erase("model.norm.weight");
  expect_contains(failure_of([&] { Model(config, weights_from(weights)); }), "lack model.norm.weight");
}

CPU_TEST("published: a setting that is unknown, absurd or not implemented is named") {
  const std::vector<std::array<std::string, 4>> cases{
      {"llama", "{", R"({"sliding_window": 4,)", "sliding_window is not implemented"},
      {"llama", "{", R"({"quantization_config": {"bits": 4},)", "quantization_config"},
      {"llama", "{", R"({"residual_multiplier": 2,)", "residual_multiplier"},
      {"llama", "{", R"({"rope_interleaved": true,)", "rope_interleaved"},
      {"llama", "{", R"({"partial_rotary_factor": 0.5,)", "partial_rotary_factor"},
      {"llama", "{", R"({"rope_scaling": {"type": "linear"},)", "rope_scaling and rope_parameters"},
      {"llama", R"("llama")", R"("gpt2")", "model_type"},
      {"llama", "ForCausalLM", "ForMaskedLM", "architectures"},
      {"llama", "silu", "gelu", "hidden_act"},
      {"llama", "llama3", "yarn", "rope_parameters.rope_type"},
      {"llama", R"("factor")", R"("beta_fast": 3, "factor")", "rope_parameters.beta_fast"},
      {"llama", R"("head_dim": 8)", R"("head_dim": 7)", "head_dim"},
      {"llama", R"(value_heads": 2)", R"(value_heads": 3)", "num_key_value_heads"},
      {"llama", R"(hidden_size": 16)", R"(hidden_size": 1000000000000)", "hidden_size"},
      {"llama", R"(hidden_size": 16)", R"(hidden_size": 1000000)", "config.json makes it [403, 1000000]"},
      {"llama", R"(layers": 2)", R"(layers": 1000000)", "lack model.layers.2.input_layernorm.weight"},
      {"llama", R"(layers": 2)", R"(layers": 1)", "model.layers.1.input_layernorm.weight, for which"},
      {"llama", R"(embeddings": false)", R"(embeddings": true)", "lm_head.weight that is not the embedding"},
      {"granite", R"(embeddings": true)", R"(embeddings": false)", "lack lm_head.weight"},
      {"granite", "linear", "dynamic", "rope_scaling.type"},
      {"granite", "{", R"({"shared_intermediate_size": 8,)", "shared_intermediate_size"},
      {"granite", R"(per_tok": 2)", R"(per_tok": 6)", "num_experts_per_tok"},
      {"granite", R"(residual_multiplier": 0.7)", R"(residual_multiplier": 0)", "residual_multiplier"}};
  for (const auto& [model, from, to, complaint] : cases) {
    expect_contains(Copy(model).with(from, to).failure(), complaint);
  }
}

CPU_TEST("published: a setting is refused only where it would change the result") {
  for (const auto& [from, to] : {std::pair{R"(attention_dropout": 0.0)", R"(attention_dropout": 0.1)"},
                                 {R"(output_router_logits": false)", R"(output_router_logits": true)"}}) {
    Copy copy("granite");
    CHECK_NOTHROW(copy.with(from, to).load());
    expect_contains(copy.failure(Purpose::training), std::string(from).substr(0, 17));
  }
  Copy copy("llama");
  copy.with("{", R"({"repetition_penalty": 1.1,)", "generation_config.json");
  CHECK_NOTHROW(copy.load(Purpose::training));
  expect_contains(copy.failure(), "repetition_penalty");
}

CPU_TEST(
    "published: absent settings have transformers' defaults, and the generation config has the last word") {
  const Copy copy("granite");
  write_bytes(copy / "config.json", R"({"model_type": "granitemoe", "eos_token_id": 9})");
  write_bytes(copy / "generation_config.json", R"({"eos_token_id": [3, 4], "do_sample": true})");
  const Config config = copy.config();
  CHECK((config.width == 4096 && config.kv_heads == 32 && config.head_width == 128 && config.experts == 8));
  CHECK((config.attention_scale == 1 && config.norm_eps == 1e-6 && !config.tied_head));
  CHECK(config.rope_frequencies[32] == doctest::Approx(0.01));
  CHECK(config.eos_tokens == std::vector<int64_t>{3, 4});
  fs::remove(copy / "generation_config.json");
  CHECK(copy.config().eos_tokens == std::vector<int64_t>{9});
}

CPU_TEST("published: weights load under either of Granite's names, with harmless extras") {
  Copy copy("granite");
  const TensorMap expected = copy.load().weights();
  copy.with_weights([](TensorMap& weights) {
    const std::string moe = "model.layers.1.block_sparse_moe.";
    for (const auto& [from, to] : {std::pair{"input_linear.weight", "experts.gate_up_proj"},
                                   {"output_linear.weight", "experts.down_proj"},
                                   {"router.layer.weight", "router.weight"}}) {
      weights[moe + to] = weights.extract(moe + from).mapped();
    }
    weights["lm_head.weight"] = weights.at("model.embed_tokens.weight");
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = ones({2});
  });
  expect_same_tensors(copy.load().weights(), expected);
  copy.with_weights([](TensorMap& weights) { weights["model.norm.weight"] = ones({16}, {.dtype = i8}); });
  expect_contains(copy.failure(), "model.norm.weight in I8");
}

CPU_TEST("published: a text is the same with a BOM and CRLF, and its windows stay out of the held-out part") {
  const Tokenizer tokenizer(kSamples / "granite" / "tokenizer.json");
  const Config config = read_config(kSamples / "granite", Purpose::training);
  CHECK(read_utf8(TemporaryFile("\xef\xbb\xbfone\r\ntwo\rthree\r\n").path()) == "one\ntwo\rthree\n");
  const TemporaryFile text("0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9");
  const Corpus corpus = read_corpus(tokenizer, config, text.path(), {});
  const std::vector<int32_t> tokens = tokenizer.encode(text.read());
  expect_exact(cat({corpus.training, corpus.held_out}), tensor(tokens));
  CHECK(corpus.held_out.numel() == std::ssize(tokens) / 10);
  expect_exact(corpus.draw_windows(9), corpus.training.expand({9, -1}));
}

}  // namespace
}  // namespace backreel::testing

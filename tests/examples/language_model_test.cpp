#include "examples/train_language_model/checkpointer.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr lm::Size kSize{.width = 32,
                         .layers = 2,
                         .experts = 4,
                         .hidden = 48,
                         .batch = 4,
                         .length = 16,
                         .steps = 60,
                         .rate = 2e-2};

std::string rhyme() {
  std::string text;
  for (int i = 0; i < 30; ++i) text += "the cat sat on the mat; ";
  return text;
}

// A model in the dtype that the trainer uses on the device.
struct TrainingRun {
  explicit TrainingRun(Device device, const lm::Method& method = {}, const lm::Size& size = kSize)
      : model(size, device.is_cuda() ? bf16 : f32, device),
        trainer(model, size, lm::split_text(text, size.length), method) {}

  std::string text = rhyme();
  lm::Model model;
  lm::Trainer trainer;
};

// Calls the body with a size for each mixer.
void with_each_mixer(const std::function<void(const lm::Size&)>& body) {
  for (const auto& named : lm::named_mixers()) {
    INFO("the mixer ", named.first);
    lm::Size size = kSize;
    size.mixer = named.second;
    body(size);
  }
}

DEVICE_TEST("language model: cached decoding gives the logits of the whole sequence") {
  const NoGrad no_grad;
  with_each_mixer([&](const lm::Size& size) {
    for (const DType dtype : {f32, f64}) {
      const lm::Model model(size, dtype, device);
      // RWKV-7 starts with matrices of zeros.
      for (Tensor parameter : model.parameters()) {
        parameter.copy_(parameter + 0.1 * normal(parameter.shape(), device, dtype));
      }
      const int64_t length = size.length + 5;  // Beyond attention's window.
      const Tensor bytes = randint(0, lm::kVocabulary, {3, length});
      lm::Caches caches = model.new_caches(3, length);
      Tensors pieces{model.logits(bytes.slice(1, 0, 4), {.caches = &caches})};
      for (int64_t t = 4; t < length; ++t) {
        pieces.push_back(model.logits(bytes.slice(1, t, t + 1), {.caches = &caches}));
      }
      expect_rounded(cat(pieces, 1), model.logits(bytes));
      CHECK(error_ratio(model.logits(bytes.slice(1, -1)), pieces.back()) > 0.1);
    }
  });
}

DEVICE_TEST("language model: learns, with the same live memory after every step") {
  with_each_mixer([&](const lm::Size& size) {
    TrainingRun training(device, {}, size);
    CHECK(training.trainer.held_out_loss() > 5);
    training.trainer.step();  // A captured step takes its memory now.
    const size_t before = memory_stats(device).live_bytes;
    for (int64_t step = 1; step < size.steps; ++step) {
      training.trainer.step();
      CHECK(memory_stats(device).live_bytes == before);
    }
    CHECK(training.trainer.held_out_loss() < 0.6);
    // Far beyond the length of training, except that so short a run does not teach RWKV-7 to forget.
    const std::string sample = training.model.sample("the", 200);
    expect_contains(sample.substr(size.mixer == lm::Mixer::rwkv7 ? 0 : 100, 100), "at on the ");
  });
}

DEVICE_TEST("language model: many steps give the same bits, eager, captured or recomputed") {
  with_each_mixer([&](lm::Size size) {
    size.steps = size.mixer == lm::Mixer::shift ? 100 : 10;
    const auto losses_and_weights = [&](const lm::Method& method) {
      manual_seed(7);
      TrainingRun training(device, method, size);
      std::vector<double> losses(size.steps);
      for (double& loss : losses) loss = training.trainer.step();
      Tensors all{tensor(losses, {.device = device})};
      for (const Tensor& parameter : training.model.parameters()) {
        all.push_back(parameter.reshape({-1}).to(f64));
      }
      return cat(all, 0);
    };
    const Tensor eager = losses_and_weights({.capture = false});
    for (const bool capture : {false, true}) {
      for (const bool recompute : {false, true}) {
        expect_same_bits(losses_and_weights({capture, recompute}), eager);
      }
    }
  });
}

DEVICE_TEST("language model: a run that is saved and resumed ends with the same bits") {
  with_each_mixer([&](const lm::Size& size) {
    const TemporaryFile file;
    const auto run_to = [&](int64_t last_step, bool resumes) {
      manual_seed(resumes ? 8 : 7);
      TrainingRun training(device, {}, size);
      lm::Checkpointer saved(file.path(), {"test", size, f32, 7, "own"}, training.trainer.state(), {});
      std::vector<double> losses = resumes ? saved.load() : std::vector<double>{};
      while (std::ssize(losses) < last_step) losses.push_back(training.trainer.step());
      saved.save(losses);
      return file.read();
    };
    const std::string uninterrupted = run_to(20, false);
    CHECK(run_to(1, false) != uninterrupted);
    run_to(9, true);
    CHECK(run_to(20, true) == uninterrupted);
    CHECK(lm::stored_recipe(file.path()).size.mixer == size.mixer);
  });
}

// With width equal to hidden, no shape shows a matrix that is read as its transpose. The losses are those
// that the writer of the file went on to, with its experts in Routing and gmm.
DEVICE_TEST("language model: a stored checkpoint with square experts gives the losses of its writer") {
  const std::string path = sample("trainer_square_v2.safetensors");
  const lm::Recipe recipe = lm::stored_recipe(path);
  REQUIRE(recipe.size.width == recipe.size.hidden);
  const std::string text = rhyme();
  const lm::Model model(recipe.size, recipe.dtype, device);
  lm::Trainer trainer(model, recipe.size, lm::split_text(text, recipe.size.length));
  lm::Checkpointer(path, recipe, trainer.state(), {}).load();
  const std::vector losses{trainer.held_out_loss(), trainer.step(), trainer.step(), trainer.step()};
  CHECK_NOTHROW(
      assert_close(tensor(losses), tensor({0.261611, 0.272980, 0.342764, 0.307509}), {.atol = 1e-4}));
}

DEVICE_TEST("language model: weights that are not finite never replace a checkpoint") {
  const TemporaryFile file("earlier");
  TrainingRun training(device);
  lm::Checkpointer saved(file.path(), {"test", kSize, f32, 7, "own"}, training.trainer.state(), {});
  const double loss = training.trainer.step();
  training.model.named_parameters().at("head").detach().select(0, 3).fill_(kInf);
  CHECK_THROWS_WITH(saved.save({loss}),
                    "head is not finite after step 1, so it was not saved: training has diverged");
  CHECK(file.read() == "earlier");
}

DEVICE_TEST("language model: stops at a step that diverges, with the weights from before it") {
  TrainingRun training(device);
  training.model.parameters().front().detach().fill_(kNan);
  const Tensor head = training.model.parameters().back().detach().clone();
  EXPECT_ERROR(training.trainer.step(), "AdamW: the gradient of parameter 0 is infinite, NaN or so large");
  expect_same_bits(training.model.parameters().back(), head);
}

}  // namespace
}  // namespace backreel::testing

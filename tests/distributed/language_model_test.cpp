#include "examples/train_language_model/trainer.h"
#include "tests/distributed/ranks_testing.h"

namespace backreel::testing {
namespace {

// Neither two nor three ranks split its batch evenly.
constexpr lm::Size kSize{.width = 32,
                         .layers = 2,
                         .experts = 4,
                         .hidden = 48,
                         .batch = 7,
                         .length = 16,
                         .steps = 50,
                         .rate = 2e-2};

Tensor loss_of(const lm::Model& model, const Tensor& windows) {
  const Tensor logits = model.logits(windows.slice(1, 0, -1)).reshape({-1, lm::kVocabulary});
  return cross_entropy(logits, windows.slice(1, 1, kSize.length + 1).reshape({-1}));
}

RANKS_TEST("language model: the ranks' gradients are one process's on the whole batch") {
  for (const auto& named : lm::named_mixers()) {
    lm::Size size = kSize;
    size.mixer = named.second;
    const lm::Model model(size, f32, device);
    const lm::Share share = lm::share_of(kSize.batch, ranks);
    DataParallel parallel(ranks, model.parameters(),
                          {.share = static_cast<double>(share.count()), .bucket_bytes = 20000});
    const Tensor windows = randint(0, lm::kVocabulary, {kSize.batch, kSize.length + 1});
    ranks.broadcast(windows);

    // RWKV-7 starts with matrices of zeros, which would hide most gradients.
    for (const Tensor& parameter : model.parameters()) {
      Tensor values = parameter.detach();
      ranks.broadcast(values.copy_(values + 0.05 * normal(values.shape(), device)));
    }

    loss_of(model, windows).backward();
    Tensors expected;
    for (Tensor parameter : model.parameters()) {
      expected.push_back(parameter.grad());
      parameter.clear_grad();
    }
    parallel.backward(loss_of(model, windows.slice(0, share.begin, share.end)));
    for (size_t i = 0; i < expected.size(); ++i) expect_rounded(model.parameters()[i].grad(), expected[i]);
  }
}

RANKS_TEST("language model: all ranks hold the same bits after 50 steps, however a step is run") {
  std::string text;
  for (int i = 0; i < 30; ++i) text += "the cat sat on the mat; ";
  const auto train = [&](const lm::Method& method, const Communicator& among) {
    manual_seed(7);
    const lm::Model model(kSize, device.is_cuda() ? bf16 : f32, device);
    lm::Trainer trainer(model, kSize, lm::split_text(text, kSize.length), method, among);
    std::vector<double> losses(kSize.steps);
    for (double& loss : losses) loss = trainer.step();
    losses.push_back(trainer.held_out_loss());
    Tensors all{tensor(losses, {.device = device})};
    for (const Tensor& parameter : model.parameters()) all.push_back(parameter.reshape({-1}).to(f64));
    return cat(all, 0).detach();
  };
  const Tensor eager = train({.capture = false}, ranks);
  expect_same_on_all(ranks, eager);
  expect_same_bits(train({.capture = true}, ranks), eager);
  expect_same_bits(train({.capture = true, .recompute = true}, ranks), eager);

  const Tensor alone = train({}, Communicator::self());
  if (ranks.size() == 1) expect_same_bits(eager, alone);
  const auto losses_in = [](const Tensor& all) { return all.slice(0, 0, kSize.steps + 1); };
  CHECK(max(abs(losses_in(eager) - losses_in(alone))).item<double>() < (device.is_cuda() ? 0.05 : 1e-3));
}

}  // namespace
}  // namespace backreel::testing

#include <algorithm>
#include <future>
#include <latch>
#include <optional>
#include <utility>

#include "tests/stress/small_transformer.h"
#include "tests/support/testing.h"

// Whole models on the user's own threads. Each returns its results, and the test's thread checks them.
namespace backreel::testing {
namespace {

constexpr int kThreads = 4;
constexpr int kSteps = 12;
constexpr int64_t kSequences = 2, kLength = 24, kWidth = 32, kExperts = 4, kCodes = 80;
constexpr int64_t kVocabulary = SmallTransformer::kVocabulary;

// A mixture of experts, a codebook and a transformer, which between them use every kind of kernel.
class Model {
 public:
  Model(Device device, DType dtype) : options_{.dtype = dtype, .device = device} {}

  Tensors parameters() const {
    Tensors all = transformer_.parameters();
    all.insert(all.end(), {table_, gain_, router_, up_, down_, codes_, head_});
    return all;
  }
  Device device() const { return options_.device; }

  // Of learning to repeat ids [sequences, length].
  Tensor loss(const Tensor& ids) const {
    const Tensor x = checkpoint([this](const Tensors& in) { return block(in[0]); }, {embedding(ids, table_)});
    const Tensor distances = nearest_with_distances(x, codes_).squared_distances;
    return cross_entropy(matmul(x, head_), ids.reshape({-1})).to(f32) + (0.01 * mean(distances).to(f32)) +
           transformer_.loss(ids) + (0.01 * sparse_penalty(x.reshape({1, -1, 2, kWidth / 2})));
  }

 private:
  static Tensor sparse_penalty(const Tensor& heads) {
    const Tensor keys = heads.select(2, 0);
    const Tensor gates = heads.select(3, 0);
    const Tensor picked = sparse_attention(heads, heads, heads, indexer_topk(heads, keys, gates, {}, {}, 3));
    return mean(picked).to(f32) + mean(square(indexer_scores(heads, keys, gates / 16))).to(f32);
  }

  Tensor block(const Tensor& x) const {
    const Tensor tokens = rms_norm(x + (0.5 * token_shift(x)), gain_).reshape({-1, kWidth});
    const TopK chosen = topk(matmul(tokens, router_), 2);
    const Routing routing(chosen.indices, kExperts);
    const Tensor hidden =
        gmm(routing.dispatch(tokens), up_, routing.batch_sizes(), {.activation = Activation::relu});
    return routing.combine(gmm(hidden, down_, routing.batch_sizes()), softmax(chosen.values, -1), tokens);
  }

  Tensor weights(const Shape& shape) const { return leaf(0.2 * randn(shape, options_)); }

  Options options_;
  Tensor table_ = weights({kVocabulary, kWidth}), gain_ = leaf(ones({kWidth}, options_));
  Tensor router_ = weights({kWidth, kExperts});
  Tensor up_ = weights({kExperts, kWidth, 2 * kWidth}), down_ = weights({kExperts, 2 * kWidth, kWidth});
  Tensor codes_ = weights({kCodes, kWidth}), head_ = weights({kWidth, kVocabulary});
  SmallTransformer transformer_{options_};  // With no dropout, whose masks would go to the threads by timing.
};

// Not from the generator, since it is a matter of timing which thread gets which of its numbers.
Tensor batch(int number, Device device) {
  std::vector<int64_t> ids(kSequences * kLength);
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = ((i * i / 5) + (i * number)) % kVocabulary;
  return tensor(ids, {kSequences, kLength}, {.device = device});
}

// What a task returned for each thread's number.
using Task = std::function<Tensors(int thread)>;
using Results = std::vector<Tensors>;

Results serially(const Task& task) {
  Results results(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) results[thread] = task(thread);
  return results;
}

// Futures, so that an exception fails the test rather than ending the program.
Results concurrently(const Task& task) {
  std::latch all_started(kThreads);
  std::vector<std::future<Tensors>> futures(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    futures[thread] = std::async(std::launch::async, [&, thread] {
      all_started.arrive_and_wait();
      return task(thread);
    });
  }
  return serially([&](int thread) { return futures[thread].get(); });
}

void expect_same_results(const Results& actual, const Results& expected) {
  REQUIRE(actual.size() == expected.size());
  for (size_t thread = 0; thread < expected.size(); ++thread) {
    REQUIRE(actual[thread].size() == expected[thread].size());
    for (size_t i = 0; i < expected[thread].size(); ++i) {
      INFO("result ", i, " of thread ", thread);
      expect_same_bits(actual[thread][i], expected[thread][i]);
    }
  }
}

struct Training {
  Tensors losses;
  std::vector<double> draws;  // One a step.
  size_t min_live_bytes = SIZE_MAX;
};

Training train(const Model& model, bool is_captured) {
  const Device device = model.device();
  AdamW optimizer(model.parameters(), {.lr = 0.01});
  MultiFunction step = [&](const Tensors& in) {
    const Tensor loss = model.loss(in[0]);
    loss.backward();
    clip_grad_norm(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    return Tensors{loss.detach(), rand({}, {.device = device})};
  };
  if (is_captured) step = capture(device, step);
  Training training;
  for (int i = 0; i < kSteps; ++i) {
    const Tensors results = step({batch(i, device)});
    training.losses.push_back(results[0]);
    training.draws.push_back(results[1].item<double>());
    training.min_live_bytes = std::min(training.min_live_bytes, memory_stats(device).live_bytes);
  }
  return training;
}

DEVICE_TEST("threads: each trains a model of its own to the same bits as alone") {
  std::vector<double> all_draws;
  const auto train_all = [&](const auto& schedule) {
    manual_seed(1);
    const std::array<Model, kThreads> models{{{device, bf16}, {device, bf16}, {device, f32}, {device, f64}}};
    const size_t bytes_of_models = memory_stats(device).live_bytes;
    std::array<Training, kThreads> trainings;
    Results results = schedule([&](int thread) {
      trainings[thread] = train(models[thread], thread == 0);
      Tensors outcome = models[thread].parameters();
      outcome.push_back(stack(trainings[thread].losses));
      return outcome;
    });
    for (const Training& training : trainings) {
      CHECK(training.losses.back().item<double>() < training.losses.front().item<double>() / 2);
      CHECK(training.min_live_bytes > bytes_of_models);
      all_draws.insert(all_draws.end(), training.draws.begin(), training.draws.end());
    }
    return results;
  };

  const size_t bytes_before = memory_stats(device).live_bytes;
  {
    const Results together = train_all(concurrently);
    const std::vector<double> drawn_together = std::exchange(all_draws, {});
    expect_same_results(together, train_all(serially));
    // Each of the generator's numbers went to one thread.
    CHECK(std::ranges::is_permutation(drawn_together, all_draws));
  }
  CHECK(memory_stats(device).live_bytes == bytes_before);
}

DEVICE_TEST("threads: they infer with shared weights, recording or not, to the same bits as alone") {
  for (const DType dtype : {bf16, f32}) {
    const Model model(device, dtype);
    const Task infer = [&](int thread) {
      Function loss = [&](const Tensors& in) { return model.loss(in[0]); };
      if (thread == 0) loss = capture(device, loss);
      std::optional<NoGrad> no_grad;
      if (thread % 2 == 0) no_grad.emplace();
      Tensors losses(kSteps);
      for (int i = 0; i < kSteps; ++i) losses[i] = loss({batch(thread + i, device)});
      return losses;
    };
    const Results together = concurrently(infer);
    expect_same_results(together, serially(infer));
    for (int thread = 0; thread < kThreads; ++thread) {
      for (const Tensor& loss : together[thread]) CHECK(loss.requires_grad() == (thread % 2 == 1));
    }
  }
}

DEVICE_TEST("threads: they search one KnnIndex to the same bits as alone") {
  const Tensor points = normal({2000, kWidth}, device);
  const KnnIndex index(points, Metric::cosine);
  const Task search = [&](int thread) {
    Tensors results;
    for (int i = 0; i < kSteps; ++i) {
      const Knn found = index.search(points.slice(0, thread, thread + 1 + (i * i)), 1 + (5 * thread));
      results.insert(results.end(), {found.distances, found.indices});
    }
    return results;
  };
  const Results together = concurrently(search);
  expect_same_results(together, serially(search));
}

Tensors take_gradients(const Model& model) {
  Tensors gradients;
  for (Tensor& parameter : model.parameters()) {
    gradients.push_back(parameter.grad());
    parameter.clear_grad();
  }
  return gradients;
}

DEVICE_TEST("threads: their gradients add up in shared weights") {
  for (const DType dtype : {bf16, f32}) {
    const Model model(device, dtype);
    for (Tensor& parameter : model.parameters()) parameter.set_grad_dtype(f32);
    // Every pass adds the same, so their order cannot change the rounding.
    const Task add_gradients = [&](int /*thread*/) {
      for (int i = 0; i < kSteps / 2; ++i) model.loss(batch(0, device)).backward();
      return Tensors{};
    };
    concurrently(add_gradients);
    const Tensors together = take_gradients(model);
    serially(add_gradients);
    expect_same_results({together}, {take_gradients(model)});
    for (const Tensor& gradient : together) CHECK(max(abs(gradient)).item<double>() > 0);
  }
}

DEVICE_TEST("threads: a gradient that one has read holds whole passes, and the others leave it alone") {
  constexpr int kPasses = 25;
  const Tensor weight = leaf(zeros({4096}, {.device = device}));
  const Results read = concurrently([&](int /*thread*/) {
    Tensors held_and_copied;
    for (int pass = 0; pass < kPasses; ++pass) {
      sum(weight + weight).backward();
      const Tensor gradient = weight.grad();
      const Tensor copy = gradient.clone();
      // Only some are held, so that other passes can still add in place.
      if (pass % 5 == 0) held_and_copied.insert(held_and_copied.end(), {gradient, copy});
    }
    return held_and_copied;
  });
  expect_exact(weight.grad(), full(weight.shape(), 2 * kPasses * kThreads));
  for (const Tensors& held_and_copied : read) {
    for (size_t i = 0; i < held_and_copied.size(); i += 2) {
      const Tensor& copy = held_and_copied[i + 1];
      const int64_t whole_passes = max(copy).item<int64_t>() / 2;
      expect_exact(copy, full(weight.shape(), 2 * whole_passes));
      expect_same_bits(held_and_copied[i], copy);
    }
  }
}

DEVICE_TEST("threads: one may run backward on a tape that another recorded") {
  const Model model(device, f32);
  model.loss(batch(0, device)).backward();
  const Tensors expected = take_gradients(model);
  std::async(std::launch::async, [&] { return model.loss(batch(0, device)); }).get().backward();
  expect_same_results({take_gradients(model)}, {expected});
}

}  // namespace
}  // namespace backreel::testing

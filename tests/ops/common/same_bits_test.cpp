#include "tests/ops/rwkv/rwkv7_testing.h"
#include "tests/support/cpu_testing.h"

// Every case is large enough to be shared between threads, and fits no vector evenly.
namespace backreel::testing {
namespace {

using Settings = void (*)(const std::function<void()>&);

// The output, and the gradient of each input.
Tensors differentiated(const Function& function, const Tensors& values) {
  Tensors inputs;
  for (const Tensor& value : values) inputs.push_back(leaf(value));
  const Tensor out = function(inputs);
  manual_seed(1);
  out.backward(normal(out.shape(), Device::cpu(), out.dtype()));
  Tensors results{out};
  for (const Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

void expect_same_bits_with(Settings settings, const std::function<Tensors()>& compute,
                           Where where = Where::current()) {
  const Tensors expected = compute();
  settings([&] {
    const Tensors results = compute();
    for (size_t i = 0; i < results.size(); ++i) expect_same_bits(results[i], expected[i], where);
  });
}

void expect_same_bits_always(const std::function<Tensors()>& compute, Where where = Where::current()) {
  expect_same_bits_with(with_each_thread_count, compute, where);
  expect_same_bits_with(with_each_vector_level, compute, where);
}

CPU_TEST("same bits: GEMMs, at any number of threads") {
  for (const DType dtype : {f32, bf16, f64}) {
    const Tensor sizes = integers({3, 0, 390, 1, 17}, device);
    const Tensors inputs{normal({411, 301}, device, dtype), normal({5, 301, 293}, device, dtype)};
    const std::array<Function, 4> functions{
        [&](const Tensors& in) { return gmm(in[0], in[1], sizes, {.activation = Activation::relu}); },
        [](const Tensors& in) { return matmul(in[0].slice(0, 0, 30), in[1].select(0, 0)); },
        [](const Tensors& in) { return matmul(in[0].slice(0, 0, 2), in[1].select(0, 1)); },
        [](const Tensors& in) { return matmul(in[0], in[1].select(0, 0).select(1, 0)); }};
    for (const Function& function : functions) {
      expect_same_bits_with(with_each_thread_count, [&] { return differentiated(function, inputs); });
    }
  }
}

CPU_TEST("same bits: moe, at any number of threads") {
  for (const DType dtype : {f32, bf16}) {
    for (const int64_t tokens : {2, 211}) {
      const Tensor experts = randint(-1, 5, {tokens, 3});
      const Tensors inputs{normal({tokens, 301}, device, dtype), normal({tokens, 3}, device, dtype),
                           normal({5, 186, 301}, device, dtype), normal({5, 301, 93}, device, dtype)};
      const Function layer = [&](const Tensors& in) { return moe(in[0], experts, in[1], in[2], in[3]); };
      expect_same_bits_with(with_each_thread_count, [&] {
        Tensors results = differentiated(layer, inputs);
        results.push_back(layer(inputs));
        return results;
      });
    }
  }
}

CPU_TEST("same bits: rwkv7, at any number of threads") {
  for (const DType dtype : {bf16, f64}) {
    const rwkv::Case c = rwkv::normal_case(
        {.length = 211, .heads = 3, .width = 19, .boundaries = {0, 3, 3, 150, 211}}, device, dtype);
    expect_same_bits_with(with_each_thread_count, [&] { return rwkv::results_of(c); });
  }
}

CPU_TEST("same bits: the supporting ops, at any number of threads and at any vector level") {
  for (const DType dtype : {f32, bf16}) {
    const Tensors inputs{normal({301, 251}, device, dtype), normal({251}, device, dtype)};
    const Tensor classes = randint(0, 251, {301});
    const Tensor ids = randint(0, 301, {900});
    const Tensor ids_by_row = randint(0, 251, {301, 90});
    const Routing routing(randint(0, 5, {301, 2}), 5);
    using In = const Tensor&;
    const std::vector<std::function<Tensor(In, In)>> functions{
        [](In x, In row) { return gelu(x) * tanh(row) + silu(x) + log(exp(x) + 1) + sin(x); },
        [](In x, In row) { return sum(x * row); },
        [](In x, In row) { return sum(x * row, 0); },
        [](In x, In row) { return mean(x * row, 1); },
        [](In x, In row) { return gather(x * row, 0, argmax(x, 0, true)); },
        [](In x, In row) { return softmax(x + row, 1); },
        [](In x, In row) { return rms_norm(x, row); },
        [](In x, In row) { return token_mix(x.unsqueeze(0), row); },
        [](In x, In row) { return token_shift(x.unsqueeze(0) * row); },
        [&](In x, In row) { return cross_entropy(x + row, classes); },
        [&](In x, In row) { return embedding(ids, x * row); },
        [&](In x, In row) { return gather(x * row, 1, ids_by_row); },
        [&](In x, In row) { return routing.combine(routing.dispatch(x * row), x.slice(1, 0, 2)); }};
    for (size_t i = 0; i < functions.size(); ++i) {
      INFO(dtype, ", function ", i);
      const Function function = [&](const Tensors& in) { return functions[i](in[0], in[1]); };
      expect_same_bits_always([&] { return differentiated(function, inputs); });
    }
  }
}

CPU_TEST("same bits: the optimizers, at any number of threads and at any vector level") {
  const Tensor start = normal({50'001}, device);
  expect_same_bits_always([&] {
    const Tensors weights{leaf(start.clone()), leaf(start.to(bf16))};
    AdamW adam(weights);
    SGD sgd(weights, {.momentum = 0.9});
    for (int step = 0; step < 2; ++step) {
      for (const Tensor& weight : weights) sum(sin(weight)).backward();
      clip_grad_norm(weights, 1);
      adam.step();
      sgd.step();
    }
    return weights;
  });
}

CPU_TEST("same bits: top-k and nearest, at any number of threads and at any vector level") {
  const Tensor x = normal({700, 33}, device, bf16);
  const Tensor y = normal({8000, 33}, device, bf16);
  expect_same_bits_always([&] {
    const Nearest many = nearest_with_distances(x, y);
    const Nearest few = nearest_with_distances(x.slice(0, 0, 3), y);
    return Tensors{many.indices,          many.squared_distances, few.indices,
                   few.squared_distances, topk(y, 7).indices,     topk(y, 300, {.dim = 0}).indices};
  });
}

CPU_TEST("same bits: knn and its gradients, at any number of threads and at any vector level") {
  const Tensors inputs{normal({301, 33}, device), normal({1500, 33}, device)};
  for (const Metric metric : {Metric::euclidean, Metric::inner_product, Metric::cosine}) {
    const Function distances = [&](const Tensors& in) {
      return knn(in[0], in[1], 9, {.metric = metric}).distances;
    };
    expect_same_bits_always([&] {
      Tensors results = differentiated(distances, inputs);
      results.push_back(KnnIndex(inputs[1], metric).search(inputs[0].slice(0, 0, 3), 9).indices);
      return results;
    });
  }
}

}  // namespace
}  // namespace backreel::testing

#include "cuda/topk/indexer_launchers.h"
#include "tests/ops/topk/indexer_inputs.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

using detail::kernel_override;
using detail::KernelChoice;
using detail::Override;

Tensors gradients(const IndexerInputs& in, const Tensor& dscores) {
  const IndexerInputs tracked{leaf(in.q), leaf(in.k), leaf(in.weights)};
  tracked.scores().backward(dscores);
  return {tracked.q.grad(), tracked.k.grad(), tracked.weights.grad()};
}

Tensors expected_gradients(const IndexerInputs& in, const Tensor& dscores) {
  const auto [dq, dk, dweights] = reference::indexer_scores_backward(dscores, in.q, in.k, in.weights);
  return {dq, dk, dweights};
}

Tensor any_dscores(const IndexerInputs& in) {
  return normal({in.q.size(0), in.q.size(1), in.k.size(1), 1}, in.q.device(),
                in.q.dtype() == f64 ? f64 : f32);
}

void expect_exact_gradients(const IndexerInputs& in, const Tensor& dscores) {
  const Tensors expected = expected_gradients(in, dscores);
  with_each_kernel_choice([&] {
    const Tensors found = gradients(in, dscores);
    for (size_t i = 0; i < found.size(); ++i) expect_exact(found[i], expected[i]);
  });
}

// A part of the queries and of the keys lies elsewhere in the kernel's tiles.
void expect_same_bits_in_parts(const IndexerInputs& in) {
  const auto from = [](const Tensor& x, int axis, int64_t first) {
    return x.slice(axis, first, x.size(axis));
  };
  const int64_t query = any_between(0, in.q.size(1) - 1);
  const int64_t key = any_between(0, in.k.size(1) - 1);
  expect_same_bits(indexer_scores(from(in.q, 1, query), from(in.k, 1, key), from(in.weights, 1, query)),
                   from(from(in.scores(), 1, query), 2, key));
}

DEVICE_TEST("indexer_scores: a case by hand") {
  for (const DType dtype : kFloats) {
    // The heads' dot products are 1, 2, -3 and -1, 1, 0.
    const IndexerInputs in{floats({1, 2, -1, 1}, {1, 1, 2, 2}, device, dtype),
                           floats({1, 0, 0, 1, -1, -1}, {1, 3, 2}, device, dtype),
                           floats({2, -3}, {1, 1, 2}, device, dtype)};
    const Tensor expected = floats({2, 1, 0}, {1, 1, 3, 1}, device, dtype == f64 ? f64 : f32);
    expect_same_bits(in.scores(), expected);
    expect_exact(in.expected_scores(), expected);

    const Tensor dscores = floats({1, 10, 100}, expected.shape(), device, expected.dtype());
    for (const Tensors& grads : {gradients(in, dscores), expected_gradients(in, dscores)}) {
      expect_values(grads[0], {2, 20, 0, -30});
      expect_values(grads[1], {2, 4, 50, 10, 0, 0});
      expect_values(grads[2], {21, 10});
    }
  }
}

DEVICE_TEST("indexer_scores: random shapes and layouts, against the reference") {
  for_each_seed(40, [&] {
    const IndexerInputs in = IndexerInputs::any(device);
    INFO(in.name());
    expect_rounded(in.scores(), in.expected_scores());
    expect_same_bits(in.in_any_layout().scores(), in.scores());
    expect_same_bits_in_parts(in);
  });
}

DEVICE_TEST("indexer_scores: inputs that repeat along an axis") {
  const IndexerInputs in = IndexerInputs::of({2, 9, 70, 32, 16}, device, bf16);
  const auto repeated = [](const Tensor& x, int axis) { return x.slice(axis, 0, 1).expand(x.shape()); };
  for (const int axis : {0, 1, 2}) {
    const IndexerInputs views{repeated(in.q, axis), repeated(in.k, axis), repeated(in.weights, axis)};
    expect_rounded(views.scores(), views.expected_scores());
  }
}

CPU_TEST("indexer_scores: many blocks, at each vector level and for any number of threads") {
  for (const IndexerSizes& sizes :
       {IndexerSizes{2, 19, 800, 60, 3}, {1, 600, 30, 1, 17}, {1, 2, 50, 515, 4}, {1, 1, 1600, 3, 130}}) {
    const IndexerInputs in = IndexerInputs::of(sizes, device, any_of(kFloats));
    const Tensor expected = in.expected_scores();
    with_each_vector_level([&] {
      const Tensor scores = in.scores();
      expect_rounded(scores, expected);
      with_each_thread_count([&] { expect_same_bits(in.scores(), scores); });
    });
  }
}

GPU_TEST("indexer_scores: the Hopper kernel's shapes") {
  for_each_hopper_case(device, [](const IndexerInputs& in) {
    const Tensor expected = in.expected_scores();
    with_each_indexer_kernel([&] {
      expect_rounded(in.scores(), expected);
      expect_same_bits(in.in_any_layout().scores(), in.scores());
      expect_same_bits_in_parts(in);
    });
  });
}

TEST_CASE("indexer_scores: which shapes the Hopper kernel takes") {
  const auto takes = [](DType dtype, int64_t heads, int64_t width, int64_t keys = 1, int capability = 90,
                        KernelChoice choice = KernelChoice::automatic) {
    detail::IndexerParams params{};
    params.dtype = dtype;
    params.heads = heads;
    params.width = width;
    params.keys = keys;
    return detail::gpu::takes_hopper_indexer(params, capability, choice);
  };
  CHECK(takes(bf16, 64, 128));
  CHECK(takes(f16, 32, 8));
  CHECK_FALSE(takes(f32, 64, 128));
  CHECK_FALSE(takes(bf16, 48, 128));
  CHECK_FALSE(takes(bf16, 64, 136));
  CHECK_FALSE(takes(bf16, 64, 68));
  CHECK_FALSE(takes(bf16, 64, 128, int64_t{1} << 31));
  CHECK_FALSE(takes(bf16, 64, 128, 1, 80));
  CHECK_FALSE(takes(bf16, 64, 128, 1, 90, KernelChoice::plain));
  CHECK_FALSE(takes(bf16, 64, 128, 1, 90, KernelChoice::portable));
}

DEVICE_TEST("indexer_scores: NaN and infinities reach only their own query or key") {
  for (const int64_t heads : {3, 32}) {
    for (const double special : {kNan, kInf, -kInf}) {
      const IndexerInputs in =
          IndexerInputs::of({2, 10, 70, heads, 8}, device, heads == 3 ? f32 : bf16).truncated();
      in.q.select(1, 1).select(1, 2).select(1, 0).fill_(special);
      in.k.select(0, 1).select(0, 0).select(0, 5).fill_(special);
      in.weights.select(1, 9).select(1, 0).fill_(special);
      // With a positive q, a feature of -inf in k gives finite scores.
      in.q.select(1, 4).fill_(1);
      const Tensor expected = in.expected_scores();
      with_each_kernel(device, [&] { expect_exact(in.scores(), expected); });
    }
  }
}

DEVICE_TEST("indexer_scores: empty sizes") {
  for (const IndexerSizes& sizes :
       {IndexerSizes{0, 2, 3, 2, 4}, {2, 0, 3, 2, 4}, {2, 2, 0, 2, 4}, {2, 2, 3, 0, 4}, {2, 2, 3, 2, 0}}) {
    IndexerInputs in = IndexerInputs::of(sizes, device, bf16);
    INFO(in.name());
    in.k.fill_(kNan);
    expect_same_bits(in.scores(), zeros({sizes.batch, sizes.queries, sizes.keys, 1}, {.device = device}));
    expect_exact(in.scores(), in.expected_scores());
    expect_exact_gradients(in, any_dscores(in));
  }
}

DEVICE_TEST("indexer_scores: gradients in any tiles, against the reference") {
  for_each_seed(30, [&] {
    // Exact dot products have the reference's signs.
    IndexerInputs in = IndexerInputs::any(device);
    in.q = in.truncated().q;
    in.k = in.truncated().k;
    INFO(in.name());
    const Tensor dscores = any_dscores(in);
    const Tensors expected = expected_gradients(in, dscores);
    const Override tiles(kernel_override.chunk_bytes, int64_t{1} << any_between(11, 22));
    with_each_kernel_choice([&] {
      const Tensors found = gradients(in, dscores);
      const Tensors again = gradients(in.in_any_layout(), any_layout(dscores));
      for (size_t i = 0; i < found.size(); ++i) {
        expect_same_bits(again[i], found[i]);
        if (in.q.dtype() == bf16 && kernel_override.choice != KernelChoice::plain) {
          CHECK(error_ratio(found[i], expected[i]) < 0x1p-7);
        } else {
          expect_rounded(found[i], expected[i]);
        }
      }
    });
  });
}

DEVICE_TEST("indexer_scores: gradients of integers are exact in bf16") {
  const IndexerInputs in = IndexerInputs::of({3, 18, 75, 4, 16}, device, bf16).truncated();
  const Tensor dscores = any_dscores(in).to(i32).to(f32);
  for (const int64_t bytes : {1 << 12, 1 << 15, 100'000, 1 << 20}) {
    const Override tiles(kernel_override.chunk_bytes, bytes);
    expect_exact_gradients(in, dscores);
  }
}

DEVICE_TEST("indexer_scores: gradcheck, and only the gradients that are needed") {
  const IndexerInputs in = IndexerInputs::of({2, 3, 5, 2, 4}, device, f64);
  const Tensors inputs{in.q, in.k, in.weights};
  const auto scores = [](const Tensors& x) { return indexer_scores(x[0], x[1], x[2]); };
  expect_right_gradients(scores, inputs);

  const Tensor dscores = any_dscores(in);
  const Tensors all = gradients(in, dscores);
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors some = inputs;
    some[i] = leaf(inputs[i]);
    scores(some).backward(dscores);
    expect_same_bits(some[i].grad(), all[i]);
  }
}

DEVICE_TEST("indexer_scores: f16 with tiny gradients, and dot products beyond its range") {
  struct Scales {
    double inputs, weights, dscores;
  };
  // The dot products overflow f16 in the first, and underflow it in the second.
  for (const auto [inputs, weights, dscores] : {Scales{0x1p9, 0x1p12, 0x1p-27}, {0x1p-15, 0x1p10, 1}}) {
    const IndexerInputs unit = IndexerInputs::of({1, 9, 40, 32, 16}, device, f16).truncated();
    const IndexerInputs in{unit.q * inputs, unit.k * inputs, unit.weights.to(f32) * weights};
    expect_exact(in.scores(), in.expected_scores());
    expect_exact_gradients(in, any_dscores(in).to(i32).to(f32) * dscores);
  }
}

DEVICE_TEST("indexer_scores: backward holds one tile of the dot products") {
  const IndexerInputs in = IndexerInputs::of({1, 64, 1024, 16, 4}, device, f32);
  const IndexerInputs tracked{leaf(in.q), leaf(in.k), leaf(in.weights)};
  const Tensor scores = tracked.scores();
  const Tensor dscores = any_dscores(in);
  constexpr size_t kTileBytes = 1 << 18;  // A sixteenth of them.
  const Override tiles(kernel_override.chunk_bytes, kTileBytes);
  gradients(in, dscores);  // cuBLAS takes its workspace once.
  reset_peak_memory(device);
  scores.backward(dscores);
  const MemoryStats stats = memory_stats(device);
  CHECK(stats.peak_bytes - stats.live_bytes < 3 * kTileBytes);
}

DEVICE_TEST("indexer_scores: bad arguments") {
  const Tensor q = normal({2, 3, 4, 8}, device);
  const Tensor k = normal({2, 5, 8}, device);
  const Tensor weights = normal({2, 3, 4}, device);
  EXPECT_ERROR(indexer_scores(q.to(i32), k, weights), "indexer_scores: q must be");
  EXPECT_ERROR(indexer_scores(q, k.to(f16), weights), "q and k");
  EXPECT_ERROR(indexer_scores(q, k, weights.to(bf16)), "q and weights");
  EXPECT_ERROR(indexer_scores(q, k, {}), "weights");
  EXPECT_ERROR(indexer_scores(q.select(2, 0), k, weights), "[B, T, H, D]");
  EXPECT_ERROR(indexer_scores(q, k.unsqueeze(2), weights), "[B, S, D]");
  EXPECT_ERROR(indexer_scores(q, k.slice(0, 0, 1), weights), "q must be [B, T, H, D] and k [B, S, D]");
  EXPECT_ERROR(indexer_scores(q, k.slice(2, 0, 7), weights), "q must be [B, T, H, D] and k [B, S, D]");
  EXPECT_ERROR(indexer_scores(q, k, weights.slice(2, 0, 1)), "weights must be [B, T, H]");
}

}  // namespace
}  // namespace backreel::testing

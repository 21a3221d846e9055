#include "autograd/tape.h"
#include "tests/ops/attention/sparse_attention_testing.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

SparseCase in_any_layout(const SparseCase& c) {
  return {any_layout(c.q),
          any_layout(c.k),
          c.folds() ? c.v : any_layout(c.v),
          any_layout(c.dy),
          any_index_form(c.indices, c.q.device()),
          c.options};
}

SparseCase any_case(Device device) {
  const auto any_width = [] { return any_of(std::array{1, 7, 8, 16, 24, 33, 64, 72, 128, 264}); };
  AttentionSizes n{.batch = any_between(1, 3),
                   .queries = any_between(1, 9),
                   .keys = any_between(1, any_of(std::array{4, 90})),
                   .groups = any_between(1, 3),
                   .width = any_width()};
  n.heads = n.groups * any_of(std::array{1, 1, 2, 3, 4, 9});
  if (any_bool()) n.value_width = any_width();
  SparseCase c = sparse_case(n, any_between(1, any_of(std::array{4, 40, 150})), device, any_of(kFloats));
  if (any_bool()) c.indices = c.indices.slice(2, 0, 1);
  if (any_between(0, 2) == 0) c.options.scale = any_of(std::array{0.01, 0.3, 1.0, -0.2});
  if (n.value_width <= n.width && any_bool()) c.v = {};
  return in_any_layout(c);
}

DEVICE_TEST("sparse_attention: a case by hand") {
  const auto tokens = [&](const std::vector<double>& values, int64_t width) {
    return floats(values, {1, std::ssize(values) / width, 1, width}, device, f64);
  };
  // The first query lists one key. The second weighs keys 0 and 2 by 1/4 and 3/4, so its ds is -3/2 and 3/2.
  // The third lists none. The last has equal scores, and lists key 2 three times, so its ds is -3/4 and 3/4.
  const double scale = std::log(3);
  const SparseCase c{
      .q = tokens({5, 1, 7, 0}, 1),
      .k = tokens({1, 9, 2}, 1),
      .v = tokens({4, 0, 50, 60, 8, 2}, 2),
      .dy = tokens({3, 5, 1, 2, 9, 9, 1, 0}, 2),
      .indices =
          integers({-1, 0, -1, -1, 2, -1, -1, 0, -1, -1, -1, -1, 2, 0, 2, 2}, device).reshape({1, 4, 1, 4}),
      .options = {.scale = scale}};
  const Tensors expected{tokens({4, 0, 7, 1.5, 0, 0, 7, 1.5}, 2), tokens({0, 1.5, 0, 0.75}, 1) * scale,
                         tokens({-1.5, 0, 1.5}, 1) * scale, tokens({3.5, 5.5, 0, 0, 1.5, 1.5}, 2)};
  const auto expect = [&](const Tensors& actual) {
    for_each_result([&](size_t i) { expect_rounded(actual[i], expected[i]); });
  };
  expect(Expectation(c).results());
  with_each_sparse_kernel(device, [&] { expect(results_of(c)); });
}

DEVICE_TEST("sparse_attention: any shapes, strides and dtypes") {
  for_each_seed(device.is_cpu() ? 40 : 100, [&] { expect_like_reference(any_case(device)); });
}

DEVICE_TEST("sparse_attention: heads and counts on each side of a tile's edge") {
  for (const auto& [heads, count] :
       {std::pair{15, 15}, {16, 16}, {17, 17}, {32, 33}, {33, 32}, {70, 65}, {2, 1100}}) {
    SparseCase c = sparse_case(
        {.queries = 2, .keys = 80, .heads = int64_t{2} * heads, .groups = 2, .width = 40, .value_width = 9},
        count, device, any_of(kFloats));
    c.indices.select(1, 0).copy_(relu(c.indices.select(1, 0)));
    if (any_bool()) c.v = {};
    const Expectation expected(c);
    const auto check = [&] { expected.check(results_of(c)); };
    INFO(describe(c));
    device.is_cpu() ? with_each_vector_level(check) : with_each_sparse_kernel(device, check);
  }
}

DEVICE_TEST("sparse_attention: rows and lists too long for scratch or shared memory [slow]") {
  expect_like_reference(
      sparse_case({.queries = 2, .keys = 5, .width = 70001, .value_width = 64000}, 3, device, f32));
  expect_like_reference(sparse_case({.queries = 2, .keys = 100, .heads = 40}, 70000, device, bf16));
}

// Folded, and with v apart on the tape but still in k's memory.
void expect_right_at_deepseek_shape(const AttentionSizes& n, int64_t count, Device device, DType dtype) {
  SparseCase c = deepseek_case(n, count, device, dtype);
  // The first query has no padding.
  c.indices.select(1, 0).copy_(randint(0, n.keys, {n.batch, n.groups, count}));
  const Expectation expected(c);
  for (const Tensor& v : {Tensor{}, c.values()}) {
    c.v = v;
    INFO(describe(c));
    with_each_sparse_kernel(device, [&] { expected.check(results_of(c)); });
  }
}

GPU_TEST("sparse_attention at DeepSeek's shape: one tile") {
  expect_right_at_deepseek_shape({.queries = 1, .keys = 100, .heads = 64}, 64, device, bf16);
}

GPU_TEST("sparse_attention at DeepSeek's shape: heads around Hopper's tiles, and too many for them") {
  for (const int64_t heads : {1, 16, 64, 65, 128, 130}) {
    for (const DType dtype : {bf16, f16}) {
      expect_right_at_deepseek_shape({.queries = 4, .keys = 150, .heads = heads}, dtype == bf16 ? 200 : 65,
                                     device, dtype);
    }
  }
}

GPU_TEST("sparse_attention at DeepSeek's shape: counts around Hopper's tiles") {
  for (const int64_t count : {1, 31, 48, 64, 65, 128, 200, 700}) {
    expect_right_at_deepseek_shape({.queries = 4, .keys = 300, .heads = 128}, count, device, bf16);
    expect_right_at_deepseek_shape({.queries = 7, .keys = 300, .heads = 16}, count, device, f16);
  }
}

GPU_TEST("sparse_attention at DeepSeek's shape: batches and groups") {
  for (const int64_t heads : {16, 65, 128}) {
    for (const int64_t groups : {1, 2}) {
      expect_right_at_deepseek_shape(
          {.batch = 2, .queries = 2, .keys = 90, .heads = groups * heads, .groups = groups}, 70, device,
          any_of(std::array{f16, bf16}));
    }
  }
}

GPU_TEST("sparse_attention at DeepSeek's shape: Hopper's longest list, and one longer [slow]") {
  for (const int64_t count : {16384, 16385}) {
    expect_right_at_deepseek_shape({.queries = 2, .keys = 2000, .heads = 16}, count, device, bf16);
  }
}

DEVICE_TEST("sparse_attention: gradients agree with finite differences") {
  const SparseCase c = sparse_case(
      {.batch = 2, .queries = 3, .keys = 3, .heads = 4, .groups = 2, .width = 3, .value_width = 2}, 5, device,
      f64);
  const Tensor indices = c.indices.to(Device::cpu());
  for (const SparseAttentionOptions& options : {SparseAttentionOptions{}, {.scale = -0.7}}) {
    expect_right_gradients(
        [&](const Tensors& in) { return sparse_attention(in[0], in[1], in[2], indices, options); },
        {c.q, c.k, c.v});
  }
  expect_right_gradients(
      [&](const Tensors& in) { return sparse_attention(in[0], in[1], in[1].slice(3, 0, 2), indices); },
      {c.q, c.k});
  expect_right_gradients([&](const Tensors& in) { return sparse_attention(in[0], in[0], in[0], indices); },
                         {c.k});
}

SPARSE_TEST("with every key listed it is attention") {
  for (const DType dtype : cases.dtypes()) {
    for (const bool causal : {false, true}) {
      SparseCase c = cases.make({.queries = 6, .keys = 67, .groups = 2}, 67, dtype);
      const Tensor keys = arange(67, {.device = device}).expand({1, 6, 1, 67});
      const Tensor last = arange(61, 67, {.device = device}).reshape({1, 6, 1, 1});
      c.indices = causal ? where(keys <= last, keys, -1) : keys;
      const AttentionCase dense{c.q, c.k, c.values(), c.dy, {.causal = causal}};
      const Expectation expected(c);
      const Tensors exact = reference_results_of(dense);
      for_each_result([&](size_t i) { expect_rounded(expected.results()[i], exact[i]); });

      const Tensors of_attention = results_of(dense);
      c.v = c.values();
      with_each_sparse_kernel(device, [&] {
        const Tensors actual = results_of(c);
        for_each_result([&](size_t i) {
          expect_within(actual[i], of_attention[i].to(Device::cpu()).to(f64), 2 * expected.tolerances()[i]);
        });
      });
    }
  }
}

SPARSE_TEST("a list may come in any order, with whole tiles of padding anywhere") {
  SparseCase c = cases.make({.queries = 4, .keys = 200}, 100, f16);
  const Expectation expected(c);
  const Tensor lists = c.indices;
  const Tensor gap = full({1, 4, 1, 192}, -1, lists.options());
  const Tensor spread = cat({lists, gap}, 3);
  for (const Tensor& indices :
       {topk(lists.to(f32), 100).values.to(i32), cat({gap, lists}, 3), spread,
        cat({lists.slice(3, 0, 37), gap, lists.slice(3, 37)}, 3),
        gather(spread, 3, topk(rand(spread.shape(), {.device = device}), 292).indices)}) {
    c.indices = indices;
    with_each_sparse_kernel(device, [&] { expected.check(results_of(c)); });
  }
}

SPARSE_TEST("a key that is listed twice counts twice") {
  SparseCase c = cases.make({.queries = 3, .keys = 2}, 70, f16);
  c.q.zero_();
  c.values().select(1, 0).fill_(0);
  c.values().select(1, 1).fill_(8);
  c.indices.fill_(-1);
  for (const int64_t slot : {0, 1, 69}) c.indices.select(3, slot).fill_(0);
  c.indices.select(3, 40).fill_(1);
  expect_like_reference(c);
  with_each_sparse_kernel(device, [&] { expect_exact(results_of(c)[0], full(c.dy.shape(), 2)); });
}

SPARSE_TEST("groups may share a list, and indices may have any form") {
  SparseCase c = cases.make({.batch = 2, .queries = 2, .keys = 50, .groups = 2}, 70);
  const Tensor shared = c.indices.slice(2, 0, 1).contiguous();
  c.indices = shared;
  expect_like_reference(c);
  with_each_sparse_kernel(device, [&] {
    c.indices = shared;
    const Tensors expected = results_of(c);
    for (const Tensor& indices : {shared.to(i64), shared.to(Device::cpu()), shared.expand({2, 2, 2, 70}),
                                  any_layout(shared), any_layout(shared.to(Device::cpu()).to(i64))}) {
      c.indices = indices;
      expect_same_results(results_of(c), expected);
    }
  });
}

SPARSE_TEST("the same bits in any layout, and for any number of threads") {
  const SparseCase c =
      cases.make({.batch = 2, .queries = device.is_cpu() ? 20 : 2, .keys = 50, .groups = 2}, 70);
  with_each_sparse_kernel(device, [&] {
    const Tensors first = results_of(c);
    with_each_thread_count([&] { expect_same_results(results_of(in_any_layout(c)), first); });
  });
}

SPARSE_TEST("a scale that is zero, negative, tiny or large") {
  for (const double scale : {0.0, -0.1, 1e-12, 2.0}) {
    SparseCase c = cases.make({.queries = 3, .keys = 90}, 70);
    c.options.scale = scale;
    expect_like_reference(c);
  }
}

DEVICE_TEST("sparse_attention: each size may be 0") {
  for (const AttentionSizes& n : kEmptySizes) {
    expect_like_reference(sparse_case(n, 5, device, bf16));
  }
}

SPARSE_TEST("no slots, or no keys") {
  expect_like_reference(cases.make({.queries = 3, .keys = 4}, 0));
  expect_like_reference(cases.make({.queries = 3, .keys = 0}, 70));
}

SPARSE_TEST("backward in many chunks") {
  for (const bool folds : {true, false}) {
    SparseCase c = cases.make({.batch = 2, .queries = 3, .keys = 50, .groups = 2}, 70);
    c.v = folds ? Tensor{} : c.values();
    // One chunk has nothing but padding.
    c.indices.select(0, 0).select(0, 1).fill_(-1);
    const Expectation expected(c);
    const CpuSettings settings;
    set_num_threads(1);
    // One list at a time, and a few in forward and in a GPU's backward, which leave a shorter last chunk.
    for (const int64_t bytes : {1, 1500, 1'000'000}) {
      with_each_sparse_kernel(device, [&] {
        const detail::Override chunked(detail::kernel_override.chunk_bytes, std::optional(bytes));
        expected.check(results_of(c));
      });
    }
  }
}

SPARSE_TEST("any inputs may be frozen") {
  SparseCase c = cases.make({.queries = 4, .keys = 90}, 70);
  c.v = c.values();
  with_each_sparse_kernel(device, [&] {
    const Tensors expected = results_of(c);
    for (int tracked = 1; tracked < 7; ++tracked) {
      CAPTURE(tracked);
      Tensors in{c.q, c.k, c.v};
      for (int i = 0; i < 3; ++i) in[i] = (tracked >> i) % 2 == 1 ? leaf(in[i]) : in[i];
      sparse_attention(in[0], in[1], in[2], c.indices).backward(c.dy);
      for (int i = 0; i < 3; ++i) {
        if (in[i].requires_grad()) expect_same_bits(in[i].grad(), expected[i + 1]);
      }
    }
  });
}

SPARSE_TEST("v may be any view of k, and dv is folded into dk only where that is right") {
  const SparseCase c = cases.make({.batch = 2, .queries = 2, .keys = 20, .groups = 2}, 30, f16);
  const int64_t width = c.k.size(3);
  const int64_t value_width = c.dy.size(3);
  const auto keys = [&](const Tensor& x) { return x.slice(1, 0, 20).slice(3, 8, 8 + width); };
  const auto prefix = [&](const Tensor& k) { return k.slice(3, 0, value_width); };
  struct Way {
    std::string_view name;
    bool folds;
    // k and v, from a base and a slice of it.
    std::function<Tensors(const Tensor&, const Tensor&)> views;
  };
  using In = const Tensor&;
  const std::vector<Way> ways{
      {"a slice of k", true,
       [&](In, In k) {
         const Tensor own = k * 1;
         return Tensors{own, prefix(own)};
       }},
      {"k itself", true, [&](In, In k) { return Tensors{k, k}; }},
      {"slices of one base", true, [&](In x, In k) { return Tensors{k, prefix(keys(x))}; }},
      {"a copy of a slice", true, [&](In, In k) { return Tensors{k, prefix(k).contiguous()}; }},
      {"v detached", false, [&](In, In k) { return Tensors{k, prefix(k).detach()}; }},
      {"k detached", false, [&](In, In k) { return Tensors{k.detach(), prefix(k)}; }},
      {"later columns", false, [&](In, In k) { return Tensors{k, prefix(k.slice(3, 8))}; }},
      {"later keys", false, [&](In x, In k) { return Tensors{k, prefix(keys(x.slice(1, 1)))}; }},
      {"other strides", false, [&](In, In k) { return Tensors{k, prefix(k).transpose(0, 2)}; }},
      {"wider than k", false, [&](In x, In k) { return Tensors{k, x.slice(1, 0, 20).slice(3, 8)}; }},
      {"another tensor", false, [&](In x, In k) { return Tensors{k, prefix(keys(x * 2))}; }}};
  const Tensor base = normal({2, 21, 2, width + 16}, device, f16);

  for (const Way& way : ways) {
    INFO(way.name);
    const Tensors views = way.views(base, keys(base));
    const Tensor dy = normal({2, 2, c.q.size(2), views[1].size(3)}, device, f16);
    const Expectation expected({c.q, views[0], views[1], dy, c.indices});
    // v has another use, with this gradient.
    const Tensor other = normal(views[1].shape(), device, f16) / 64;
    const Tensor wide_other = other.to(Device::cpu()).to(f64);
    const auto in_base = [&](const Tensor& dk, const Tensor& dv) {
      const Tensor x = leaf(zeros(base.shape(), {.dtype = f64}));
      const Tensors kv = way.views(x, keys(x));
      (sum(kv[0] * dk) + sum(kv[1] * dv)).backward();
      return x.grad();
    };
    const Tensor gradient = in_base(expected.results()[2], expected.results()[3] + wide_other);
    const Tensor tolerance =
        in_base(expected.tolerances()[2], expected.tolerances()[3] + (abs(wide_other) / 512));
    with_each_sparse_kernel(device, [&] {
      const Tensor x = leaf(base);
      const Tensors kv = way.views(x, keys(x));
      const Tensor out = sparse_attention(c.q, kv[0], kv[1], c.indices);
      const bool has_edge_to_v = detail::TensorImpl::of(out).source.record->inputs[2].record != nullptr;
      CHECK(has_edge_to_v == (!way.folds && kv[1].requires_grad()));
      (sum(out * dy) + sum(kv[1] * other)).backward();
      expect_within(out.detach(), expected.results()[0], expected.tolerances()[0]);
      expect_within(x.grad(), gradient, tolerance);
    });
  }
}

DEVICE_TEST("sparse_attention: v folds when it is sliced before it gets its axis of groups") {
  const SparseCase c = sparse_case({.queries = 3, .keys = 9, .value_width = 8}, 5, device, bf16);
  const Tensor latent = leaf(c.k.squeeze(2));
  sparse_attention(c.q, latent.unsqueeze(2), latent.slice(2, 0, 8).unsqueeze(2), c.indices).backward(c.dy);
  expect_same_bits(latent.grad().unsqueeze(2), results_of(SparseCase{c.q, c.k, {}, c.dy, c.indices})[2]);
}

SPARSE_TEST("a captured graph follows the indices of each replay") {
  const SparseCase c = cases.make({.queries = 5, .keys = 90}, 70);
  const MultiFunction step = [&](const Tensors& in) {
    return results_of(SparseCase{c.q, c.k, c.v, c.dy, in[0]});
  };
  const detail::Override chunked(detail::kernel_override.chunk_bytes, std::optional(70 * c.k.size(3) * 10));
  const MultiFunction captured = capture(device, step);
  for_each_seed(3, [&] {
    const Tensor indices = any_lists(c.indices.shape(), any_between(1, 90), device);
    expect_same_results(captured({indices}), step({indices}));
  });
}

SPARSE_TEST("checkpoint gives the same gradients, and notices a changed scale or list") {
  SparseCase c = cases.make({.queries = 5, .keys = 90}, 70);
  c.v = {};
  c.options.scale = 0.05;
  const Tensors expected = results_of(c);
  const auto prefix = [&](const Tensor& k) { return k.slice(3, 0, c.dy.size(3)); };
  const Function layer = [&](const Tensors& in) {
    return sparse_attention(in[0], in[1], in.size() > 2 ? in[2] : prefix(in[1]), c.indices, c.options);
  };
  for (const bool slices_outside : {false, true}) {
    Tensors in{leaf(c.q), leaf(c.k)};
    if (slices_outside) in.push_back(prefix(in[1]));
    checkpoint(layer, in).backward(c.dy);
    for (const size_t i : {0, 1}) expect_same_bits(in[i].grad(), expected[i + 1]);
  }

  const Tensors in{leaf(c.q), leaf(c.k)};
  const Tensor out = checkpoint(layer, in);
  c.options.scale = 0.06;
  EXPECT_ERROR(out.backward(c.dy), "checkpoint");
  const Tensor plain = layer(in);
  c.indices.fill_(0);
  EXPECT_ERROR(plain.backward(c.dy), "sparse_attention");
}

DEVICE_TEST("sparse_attention: memory does not grow with all the listed keys [slow]") {
  const CpuSettings settings;
  set_num_threads(2);
  const int64_t queries = device.is_cpu() ? 2048 : 65536;
  const SparseCase c =
      sparse_case({.queries = queries, .keys = 512, .heads = 1, .width = 128}, 512, device, bf16);
  const size_t live = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  results_of(c);
  // The listed rows of k and v would take 512 MiB on the CPU, and 16 GiB on a GPU.
  CHECK(memory_stats(device).peak_bytes - live < (device.is_cpu() ? size_t{40} << 20 : size_t{2800} << 20));
}

GPU_TEST("sparse_attention at DeepSeek's shape: padding to Hopper's tiles counts as scratch memory [slow]") {
  const SparseCase c = deepseek_case({.queries = 262144, .keys = 512, .heads = 1}, 2, device, bf16);
  const size_t live = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  results_of(c);
  // The padded weights of all the lists would take 8 GiB, and q's copy and the results take 1 GiB.
  CHECK(memory_stats(device).peak_bytes - live < size_t{3600} << 20);
}

SPARSE_TEST("an index past the keys or below -1 is refused, and the next call works") {
  const SparseCase c = cases.make({.queries = 3, .keys = 90}, 70);
  const auto with = [&](int64_t position, int64_t index, Device where) {
    SparseCase bad = c;
    bad.indices = c.indices.to(index > 1 << 30 ? i64 : i32).to(where).clone();
    bad.indices.reshape({-1}).select(0, position).copy_(tensor({index}).reshape({}));
    return bad;
  };
  EXPECT_ERROR(results_of(with(71, 90, Device::cpu())),
               "sparse_attention: indices must be from -1 to 89, but element 71 is 90");
  // A GPU runs backward too before it reports the fault, and must neither hang nor leave the tensors.
  with_each_sparse_kernel(device, [&] {
    const Tensors before = results_of(c);
    EXPECT_FAULT(results_of(with(209, 90, device)),
                 "sparse_attention: indices must be from -1 to 89, but element 209 is 90");
    EXPECT_FAULT(results_of(with(0, -2, device)), "but element 0 is -2");
    EXPECT_FAULT(results_of(with(100, 1 << 30, device)), "but element 100 is 1073741824");
    EXPECT_FAULT(results_of(with(64, int64_t{1} << 32, device)), "but element 64 is 4294967296");
    EXPECT_FAULT(sparse_attention(c.q, c.k.slice(1, 0, 0), c.values().slice(1, 0, 0), zeros_like(c.indices)),
                 "indices must be from -1 to -1");
    expect_same_results(results_of(c), before);
  });
}

DEVICE_TEST("sparse_attention: bad arguments are refused") {
  const Tensor q = normal({1, 3, 6, 8}, device);
  const Tensor k = normal({1, 5, 3, 8}, device);
  const Tensor indices = zeros({1, 3, 3, 2}, {.dtype = i32});
  const auto with = [&](const Tensor& lists) { return sparse_attention(q, k, k, lists); };
  EXPECT_ERROR(sparse_attention({}, k, k, indices), "sparse_attention: q must hold a tensor");
  EXPECT_ERROR(sparse_attention(q, k.to(f16), k, indices), "sparse_attention: q and k must have one dtype");
  EXPECT_ERROR(sparse_attention(q, k, k.slice(1, 1), indices), "k must be [B, S, G, D] and v [B, S, G, Dv]");
  EXPECT_ERROR(sparse_attention(q.slice(2, 1), k, k, indices), "sparse_attention: G must divide H");
  EXPECT_ERROR(sparse_attention(q, k, k, indices, {.scale = kNan}), "sparse_attention: scale must be");
  EXPECT_ERROR(with({}), "sparse_attention: indices must hold a tensor");
  EXPECT_ERROR(with(indices.to(f32)), "sparse_attention: indices must be i32 or i64, but is f32[1,3,3,2]");
  EXPECT_ERROR(with(indices.select(0, 0)), "sparse_attention: indices must be [B, T, G, count]");
  for (const Tensor& lists : {indices.expand({2, 3, 3, 2}), indices.slice(1, 1), indices.slice(2, 1)}) {
    EXPECT_ERROR(with(lists), "indices must be [B, T, G, count] or [B, T, 1, count] for q f32[1,3,6,8]");
    EXPECT_ERROR(reference::sparse_attention(q, k, k, lists), "indices must be integers of shape [1,3,3,2]");
  }
  EXPECT_ERROR(reference::sparse_attention(q, k, k, indices + 5),
               "indices must be from -1 to 4, but one is 5");
  EXPECT_ERROR(reference::sparse_attention(q, k, k, indices - 2), "but one is -2");
  EXPECT_ERROR(reference::sparse_attention_backward(k, q, k, k, indices), "dy must be [1,3,6,8]");
}

}  // namespace
}  // namespace backreel::testing

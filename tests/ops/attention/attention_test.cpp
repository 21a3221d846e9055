#include "tests/ops/attention/attention_testing.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

// One sequence of one head.
Tensor tokens(const std::vector<double>& values, int64_t width, Device device) {
  return floats(values, {1, std::ssize(values) / width, 1, width}, device, f64);
}

AttentionCase any_case(Device device, int64_t max_length) {
  const DType dtype = device.is_cuda() && any_bool() ? any_of(std::array{f16, bf16}) : any_of(kFloats);
  const auto any_width = [] { return any_of(std::array{1, 7, 8, 8, 24, 64, 64, 72, 128, 136, 256, 264}); };
  const auto any_length = [&] { return any_between(1, any_of(std::array<int64_t, 3>{4, 40, max_length})); };
  const bool is_packed = any_between(0, 2) == 0;
  AttentionSizes n{.batch = is_packed ? 1 : any_between(1, 3),
                   .queries = any_length(),
                   .keys = any_length(),
                   .groups = any_between(1, 3),
                   .width = any_width()};
  n.heads = n.groups * any_of(std::array{1, 1, 2, 3, 5});
  if (is_packed || any_bool()) n.queries = n.keys = std::max(n.queries, n.keys);
  if (any_between(0, 2) == 0) n.value_width = any_width();

  AttentionOptions options{.causal = any_between(0, 2) > 0};
  if (options.causal && any_bool()) options.window = any_between(1, n.keys + 1);
  if (any_between(0, 2) == 0) options.scale = any_of(std::array{0.01, 0.3, 1.0, -0.2});
  if (is_packed) {
    const int64_t sequences = any_of(std::array{1, 2, 5, 33, 300});
    options.cu_seqlens = any_index_form(tensor(any_boundaries(n.keys, sequences)), device);
  } else if (any_bool()) {
    options.kv_lengths = any_index_form(randint(0, n.keys + 1, {n.batch}), device);
  }
  const AttentionCase c = normal_case(n, device, dtype, options);
  return {any_layout(c.q), any_layout(c.k), any_layout(c.v), any_layout(c.dy), options};
}

// On a GPU each has tiles of its own.
std::vector<int64_t> kernel_widths(Device device) {
  return device.is_cpu() ? std::vector<int64_t>{64} : std::vector<int64_t>{64, 128, 256};
}

// With equal scores and one-hot rows, each element of out counts a few keys, and each of dv a few queries.
AttentionCase counting_case(const AttentionSizes& n, Device device, const AttentionOptions& options) {
  const auto one_hot_rows = [](Tensor x) {
    const int64_t width = x.size(3);
    const Tensor hot = arange(width).expand({x.size(1), width}).reshape({-1}).slice(0, 0, x.size(1));
    return x.copy_((hot.reshape({-1, 1, 1}) == arange(width)).to(f32));
  };
  AttentionCase c = normal_case(n, device, any_of(std::array{f16, bf16}), options);
  return {c.q.zero_(), c.k, one_hot_rows(c.v), one_hot_rows(c.dy), options};
}

void expect_right_masks(const AttentionSizes& n, Device device, const AttentionOptions& options) {
  expect_like_reference(counting_case(n, device, options));
  expect_like_reference(normal_case(n, device, f16, options));
}

DEVICE_TEST("attention: a case by hand") {
  // The first query sees one key. The second weighs the two by 1/4 and 3/4, so its ds is -3/2 and 3/2.
  const double scale = std::log(3);
  const AttentionCase c{.q = tokens({5, 1}, 1, device),
                        .k = tokens({1, 2}, 1, device),
                        .v = tokens({4, 0, 8, 2}, 2, device),
                        .dy = tokens({3, 5, 1, 2}, 2, device),
                        .options = {.causal = true, .scale = scale}};
  const Tensors expected{tokens({4, 0, 7, 1.5}, 2, device), tokens({0, 1.5}, 1, device) * scale,
                         tokens({-1.5, 1.5}, 1, device) * scale, tokens({3.25, 5.5, 0.75, 1.5}, 2, device)};
  const auto expect = [&](const Tensors& actual) {
    for_each_result([&](size_t i) { expect_rounded(actual[i], expected[i]); });
  };
  expect(reference_results_of(c));
  with_each_attention_kernel(device, [&] { expect(results_of(c)); });
}

DEVICE_TEST("attention: each mask by hand") {
  const Tensor v = tokens({6, 12, 24, 54}, 1, device);
  const auto expect_means = [&](int64_t queries, const AttentionOptions& options,
                                const std::vector<double>& means, Where where = Where::current()) {
    const Tensor q = zeros({1, queries, 1, 1}, v.options());
    expect_rounded(reference::attention(q, v, v, options), tokens(means, 1, device), where);
    expect_rounded(attention(q, v, v, options), tokens(means, 1, device), where);
  };
  expect_means(2, {}, {24, 24});
  expect_means(2, {.causal = true}, {14, 24});
  expect_means(5, {.causal = true}, {0, 6, 9, 14, 24});
  expect_means(4, {.causal = true, .window = 2}, {6, 9, 18, 39});
  expect_means(1, {.causal = true, .window = std::numeric_limits<int64_t>::max()}, {24});
  expect_means(2, {.kv_lengths = tensor({3})}, {14, 14});
  expect_means(2, {.causal = true, .window = 2, .kv_lengths = tensor({3})}, {9, 18});
  expect_means(4, {.cu_seqlens = tensor({0, 2, 2, 4})}, {9, 9, 39, 39});
  expect_means(4, {.causal = true, .cu_seqlens = tensor({0, 1, 4})}, {6, 12, 18, 30});
}

DEVICE_TEST("attention: neighbouring heads share a group, and the default scale is 1 / sqrt(D)") {
  const Tensor q = ones({1, 1, 4, 4}, {.dtype = f64, .device = device});
  const Tensor k = floats({0, 0, 1, 1}, {1, 2, 2, 1}, device, f64).expand({1, 2, 2, 4}) * (std::log(3) / 2);
  const Tensor v = floats({4, 40, 8, 80}, {1, 2, 2, 1}, device, f64);
  for (const Tensor& out : {attention(q, k, v), reference::attention(q, k, v)}) {
    expect_rounded(out, floats({7, 7, 70, 70}, {1, 1, 4, 1}, device, f64));
  }
}

DEVICE_TEST("attention: any shapes, options, strides and dtypes") {
  for_each_seed(device.is_cpu() ? 30 : 100, [&] { expect_like_reference(any_case(device, 70)); });
}

DEVICE_TEST("attention: any shapes, options, strides and dtypes, over many tiles [slow]") {
  for_each_seed(device.is_cpu() ? 40 : 150, [&] { expect_like_reference(any_case(device, 400)); });
}

DEVICE_TEST("attention: each width of the tensor-core kernels, in both dtypes") {
  for (const int64_t width : {64, 128, 256}) {
    for (const DType dtype : {f16, bf16}) {
      for (const int64_t queries : {3, 70}) {
        expect_like_reference(
            normal_case({.queries = queries, .keys = 140, .width = width}, device, dtype, {.causal = true}));
      }
    }
  }
}

// Three blocks add to a query's dQ in turn: one stores, one adds, and one writes the result.
GPU_TEST("attention: several tiles of rows and of keys, in each width") {
  for (const int64_t width : {64, 128}) {
    for (const AttentionOptions& options :
         {AttentionOptions{},
          {.causal = true},
          {.causal = true, .window = 150},
          {.causal = true, .cu_seqlens = integers({0, 7, 290, 330}, device)}}) {
      expect_like_reference(normal_case({.queries = 330, .keys = 330, .width = width}, device,
                                        any_of(std::array{f16, bf16}), options));
    }
  }
}

DEVICE_TEST("attention: lengths on each side of a tile's edge [slow]") {
  for (const int64_t width : kernel_widths(device)) {
    for (const int64_t queries : {1, 16, 17, 31, 33, 48, 49, 64, 65, 128, 129, 193, 257}) {
      for (const int64_t keys : {1, 31, 32, 33, 63, 64, 65, 81, 127, 128, 129, 257}) {
        expect_right_masks({.queries = queries, .keys = keys, .heads = 1, .width = width}, device,
                           {.causal = any_between(0, 3) > 0});
      }
    }
  }
}

DEVICE_TEST("attention: a group's heads straddle the tiles of rows") {
  for (const auto& [queries, heads] :
       {std::pair{1, 17}, {2, 24}, {7, 7}, {43, 3}, {90, 3}, {1, 130}, {3, 130}, {2, 257}}) {
    expect_right_masks({.queries = queries, .keys = 70, .heads = heads}, device,
                       {.causal = true, .window = 33});
  }
}

DEVICE_TEST("attention: windows on each side of a tile's edge [slow]") {
  for (const int64_t width : kernel_widths(device)) {
    for (const int64_t window : {1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 389}) {
      for (const int64_t queries : {5, 150, 390}) {
        expect_right_masks({.queries = queries, .keys = 390, .width = width}, device,
                           {.causal = true, .window = window});
      }
    }
  }
}

DEVICE_TEST("attention: a window on a cache") {
  const Tensor lengths = integers({0, 1, 3, 64, 65, 200}, device);
  for (const int64_t queries : {1, 4, 30}) {
    for (const int64_t window : {1, 64}) {
      expect_right_masks({.batch = 6, .queries = queries, .keys = 200}, device,
                         {.causal = true, .window = window, .kv_lengths = lengths});
    }
  }
}

DEVICE_TEST("attention: decoding from a long cache [slow]") {
  for (const int64_t width : kernel_widths(device)) {
    const AttentionSizes n{.batch = 3, .queries = 1, .keys = 5000, .heads = 8, .groups = 2, .width = width};
    for (const int64_t window : {0, 1500}) {
      expect_right_masks(n, device,
                         {.causal = true, .window = window, .kv_lengths = integers({5000, 7, 2049}, device)});
    }
  }
}

DEVICE_TEST("attention: packed sequences on each side of a tile's edge [slow]") {
  const Tensor boundaries =
      cumsum(integers({0, 0, 1, 63, 64, 65, 0, 0, 127, 2, 129, 128, 31, 33, 0}, device), 0);
  for (const int64_t width : kernel_widths(device)) {
    const AttentionSizes n{.queries = 643, .keys = 643, .heads = 3, .width = width};
    expect_right_masks(n, device, {.cu_seqlens = boundaries});
    expect_right_masks(n, device, {.causal = true, .cu_seqlens = boundaries});
    expect_right_masks(n, device, {.causal = true, .window = 40, .cu_seqlens = boundaries});
  }
}

DEVICE_TEST("attention: many short packed sequences") {
  for (const int64_t sequences : {40, 1100}) {
    expect_right_masks(
        {.queries = 150, .keys = 150}, device,
        {.causal = sequences == 40, .cu_seqlens = integers(any_boundaries(150, sequences), device)});
  }
}

DEVICE_TEST("attention: 70000 sequences [slow]") {
  const AttentionCase c = normal_case({.batch = 70000, .queries = 2, .keys = 2, .width = 8}, device, bf16);
  const Tensors expected = reference_results_of(c);
  const Tensors tolerances = tolerances_of(c, expected);
  const auto pack = [](const Tensor& x) { return x.reshape({1, 140000, -1, 8}); };
  const AttentionCase packed{
      pack(c.q), pack(c.k), pack(c.v), pack(c.dy), {.cu_seqlens = arange(0, 140001, 2)}};
  with_each_attention_kernel(device, [&] {
    for (const Tensors& actual : {results_of(c), results_of(packed)}) {
      for_each_result([&](size_t i) {
        expect_within(actual[i].reshape(expected[i].shape()), expected[i], tolerances[i]);
      });
    }
  });
}

DEVICE_TEST("attention: values of another width than the keys'") {
  for (const auto& [width, value_width] : {std::pair{192, 128}, {8, 256}, {128, 64}, {64, 5}, {3, 64}}) {
    expect_like_reference(normal_case({.queries = 35, .keys = 70, .width = width, .value_width = value_width},
                                      device, bf16, {.causal = true}));
  }
}

DEVICE_TEST("attention: a scale that is zero, negative, tiny or large") {
  for (const double scale : {0.0, -0.5, 1e-12, 8.0}) {
    for (const DType dtype : {bf16, f32}) {
      expect_like_reference(
          normal_case({.queries = 40, .keys = 70}, device, dtype, {.causal = true, .scale = scale}));
    }
  }
}

DEVICE_TEST("attention: each size may be 0") {
  for (const AttentionSizes& n : kEmptySizes) {
    expect_like_reference(normal_case(n, device, bf16, {.causal = true}));
  }
  expect_like_reference(normal_case({.queries = 0, .keys = 0}, device, f32, {.cu_seqlens = tensor({0})}));
}

DEVICE_TEST("attention: views of one projection, and broadcast inputs") {
  const Tensor qkv = normal({2, 70, 4 + 2 + 2, 16}, device, bf16);
  const Tensor dy = normal({16}, device, bf16).expand({2, 70, 4, 16});
  const Tensor q = qkv.slice(2, 0, 4);
  expect_like_reference({q, qkv.slice(2, 4, 6), qkv.slice(2, 6, 8), dy, {.causal = true}});
  const Tensor shared = qkv.slice(0, 0, 1).slice(2, 7, 8).expand({2, 70, 2, 16});
  expect_like_reference({q, shared, shared, dy, {}});
}

DEVICE_TEST("attention: gradients agree with finite differences") {
  const AttentionCase c = normal_case(
      {.queries = 5, .keys = 5, .heads = 4, .groups = 2, .width = 3, .value_width = 2}, device, f64);
  for (const AttentionOptions& options : {AttentionOptions{},
                                          {.causal = true, .scale = -0.7, .window = 2},
                                          {.causal = true, .kv_lengths = tensor({3})},
                                          {.cu_seqlens = tensor({0, 2, 2, 5})}}) {
    expect_right_gradients([&](const Tensors& in) { return attention(in[0], in[1], in[2], options); },
                           {c.q, c.k, c.v});
  }
  expect_right_gradients([](const Tensors& in) { return attention(in[0], in[0], in[0]); }, {c.k});
}

DEVICE_TEST("attention: any one input may be tracked alone") {
  const AttentionCase c = normal_case({.queries = 20, .keys = 70}, device, bf16, {.causal = true});
  const Tensors expected = results_of(c);
  for (size_t tracked = 0; tracked < 3; ++tracked) {
    Tensors in{c.q, c.k, c.v};
    in[tracked] = leaf(in[tracked]);
    attention(in[0], in[1], in[2], c.options).backward(c.dy);
    expect_same_bits(in[tracked].grad(), expected[tracked + 1]);
  }
}

DEVICE_TEST("attention: a prompt in chunks, through a cache, gives what it gives whole") {
  for (const int64_t window : {0, 40}) {
    const AttentionCase c = normal_case({.queries = 150, .keys = 150, .heads = 4, .groups = 2}, device, f16,
                                        {.causal = true, .window = window});
    const Tensors expected = reference_results_of(c);
    const Tensor tolerance = tolerances_of(c, expected)[0];
    with_each_attention_kernel(device, [&] {
      const Tensor k = full({1, 200, 2, 16}, kNan, c.k.options());
      const Tensor v = k.clone();
      Tensors chunks;
      for (const auto& [start, end] : {std::pair{0, 70}, {70, 71}, {71, 72}, {72, 80}, {80, 150}}) {
        k.slice(1, start, end).copy_(c.k.slice(1, start, end));
        v.slice(1, start, end).copy_(c.v.slice(1, start, end));
        chunks.push_back(
            attention(c.q.slice(1, start, end), k, v,
                      {.causal = true, .window = window, .kv_lengths = integers({end}, device)}));
      }
      expect_within(cat(chunks, 1), expected[0], tolerance);
    });
  }
}

DEVICE_TEST("attention: the same bits on each run, in any layout, and for any number of threads") {
  const int64_t length = device.is_cpu() ? 200 : 700;
  for (const DType dtype : {bf16, f32}) {
    for (const int64_t queries : {int64_t{1}, length}) {
      const AttentionCase c = normal_case({.queries = queries, .keys = length, .heads = 4, .groups = 2},
                                          device, dtype, {.causal = true});
      with_each_attention_kernel(device, [&] {
        const Tensors first = results_of(c);
        with_each_thread_count([&] {
          const Tensors again =
              results_of({any_layout(c.q), any_layout(c.k), any_layout(c.v), any_layout(c.dy), c.options});
          for_each_result([&](size_t i) { expect_same_bits(again[i], first[i]); });
        });
      });
    }
  }
}

GPU_TEST("attention: the same bits in twenty runs, with many more tiles than SMs [slow]") {
  for (const int64_t width : {64, 128, 256}) {
    for (const AttentionOptions& options :
         {AttentionOptions{},
          {.causal = true},
          {.causal = true, .window = 700},
          {.causal = true, .cu_seqlens = integers(any_boundaries(6000, 9), device)}}) {
      const AttentionCase c = normal_case(
          {.queries = 6000, .keys = 6000, .heads = 16, .groups = 8, .width = width}, device, f16, options);
      for (const auto choice : {detail::KernelChoice::automatic, detail::KernelChoice::portable}) {
        const detail::Override forced(detail::kernel_override.choice, choice);
        const Tensors first = results_of(c);
        for (int run = 1; run < 20; ++run) {
          const Tensors again = results_of(c);
          for_each_result([&](size_t i) { CHECK(sum(again[i] != first[i]).item<int64_t>() == 0); });
        }
        // The last group again, in f32.
        const auto last = [](const Tensor& x) { return x.slice(2, -x.size(2) / 8).to(f32); };
        const Tensors wide = results_of({last(c.q), last(c.k), last(c.v), last(c.dy), options});
        for_each_result([&](size_t i) { CHECK(error_ratio(last(first[i]), wide[i]) < 1e-3); });
      }
    }
  }
}

DEVICE_TEST("attention: a captured graph follows the lengths of each replay") {
  for (const int64_t queries : {1, 60}) {
    const AttentionCase c = normal_case({.batch = 2, .queries = queries, .keys = 300}, device, bf16);
    const MultiFunction step = [&](const Tensors& in) {
      return results_of({c.q, c.k, c.v, c.dy, {.causal = true, .kv_lengths = in[0]}});
    };
    const MultiFunction captured = capture(device, step);
    for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{1, 0}, {300, 65}, {2, 299}}) {
      const Tensors replayed = captured({integers(lengths, device)});
      const Tensors eager = step({integers(lengths, device)});
      for_each_result([&](size_t i) { expect_same_bits(replayed[i], eager[i]); });
    }
  }
}

DEVICE_TEST("attention: a captured graph follows the boundaries of each replay") {
  const AttentionCase c = normal_case({.queries = 200, .keys = 200}, device, bf16);
  const MultiFunction step = [&](const Tensors& in) {
    return results_of({c.q, c.k, c.v, c.dy, {.causal = true, .cu_seqlens = in[0]}});
  };
  const MultiFunction captured = capture(device, step);
  for_each_seed(3, [&] {
    const Tensor boundaries = integers(any_boundaries(200, 4), device);
    const Tensors replayed = captured({boundaries});
    const Tensors eager = step({boundaries});
    for_each_result([&](size_t i) { expect_same_bits(replayed[i], eager[i]); });
  });
}

DEVICE_TEST("attention: checkpoint gives the same gradients, and notices a changed option") {
  const AttentionOptions options{
      .causal = true, .scale = 0.3, .window = 50, .cu_seqlens = integers({0, 20, 90}, device)};
  AttentionCase c = normal_case({.queries = 90, .keys = 90}, device, bf16, options);
  const Function layer = [&](const Tensors& in) { return attention(in[0], in[1], in[2], c.options); };
  const Tensors in{leaf(c.q), leaf(c.k), leaf(c.v)};
  checkpoint(layer, in).backward(c.dy);
  const Tensors expected = results_of(c);
  for (size_t i = 0; i < in.size(); ++i) expect_same_bits(in[i].grad(), expected[i + 1]);

  const Tensor out = checkpoint(layer, in);
  c.options.window = 51;
  EXPECT_ERROR(out.backward(c.dy), "checkpoint");
}

DEVICE_TEST("attention: memory is linear in the length [slow]") {
  const CpuSettings settings;
  set_num_threads(2);  // Each has its own tiles.
  const int64_t length = device.is_cpu() ? 4096 : 65536;
  const AttentionCase c =
      normal_case({.queries = length, .keys = length, .width = 64}, device, bf16, {.causal = true});
  const size_t live = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  results_of(c);
  // One head's scores would take 32 times the bytes of q on the CPU, and 512 times on a GPU.
  CHECK(memory_stats(device).peak_bytes - live < 16 * element_size(bf16) * c.q.numel());
}

DEVICE_TEST("attention: bad lengths and boundaries are refused, and the next call works") {
  for (const int64_t queries : {1, 70}) {
    const AttentionCase c = normal_case({.batch = 2, .queries = queries, .keys = 70}, device, bf16);
    const auto attend = [&](const Tensor& lengths) {
      return attention(c.q, c.k, c.v, {.kv_lengths = lengths});
    };
    EXPECT_ERROR(attend(tensor({3, 71})),
                 "attention: kv_lengths must be from 0 to 70, but kv_lengths[1] is 71");
    with_each_attention_kernel(device, [&] {
      EXPECT_FAULT(attend(integers({3, 71}, device)), "from 0 to 70, but kv_lengths[1] is 71");
      EXPECT_FAULT(attend(integers({-1, 3}, device)), "kv_lengths[0] is -1");
      EXPECT_FAULT(attend(integers({int64_t{1} << 40, 3}, device)), "kv_lengths[0] is 1099511627776");
      expect_same_bits(attend(integers({70, 70}, device)), attend({}));
    });
  }

  // A GPU runs backward too before it reports the fault, and must neither hang nor leave the tensors.
  const AttentionCase c = normal_case({.queries = 300, .keys = 300}, device, bf16);
  const auto train = [&](const std::vector<int64_t>& boundaries) {
    return results_of({c.q, c.k, c.v, c.dy, {.causal = true, .cu_seqlens = integers(boundaries, device)}});
  };
  with_each_attention_kernel(device, [&] {
    const Tensors before = train({0, 100, 300});
    EXPECT_FAULT(train({1, 300}), "attention: cu_seqlens must start at 0, but starts at 1");
    EXPECT_FAULT(train({-1000000, 300}), "but starts at -1000000");
    EXPECT_FAULT(train({0, 290, 10, 300}), "cu_seqlens must not decrease, but cu_seqlens[2] is 10 after 290");
    EXPECT_FAULT(train({0, 300, 0, 300, 0, 300}), "must not decrease");
    EXPECT_FAULT(train({0, 1000000, 300}), "must not decrease");
    EXPECT_FAULT(train({0, 299}), "cu_seqlens must end at the 300 tokens, but ends at 299");
    EXPECT_FAULT(train({0, 2, 1000000}), "but ends at 1000000");
    const Tensors after = train({0, 100, 300});
    for_each_result([&](size_t i) { expect_same_bits(after[i], before[i]); });
  });
}

DEVICE_TEST("attention: bad arguments are refused") {
  const Tensor q = normal({1, 3, 4, 8}, device);
  const Tensor k = normal({1, 5, 2, 8}, device);
  const auto with = [&](const AttentionOptions& options) { return attention(q, k, k, options); };
  EXPECT_ERROR(attention({}, k, k), "attention: q must hold a tensor");
  EXPECT_ERROR(attention(q, k, {}), "attention: v must hold a tensor");
  EXPECT_ERROR(attention(q.to(i32), k.to(i32), k.to(i32)), "attention: q must");
  EXPECT_ERROR(attention(q, k.to(f16), k), "attention: q and k must have one dtype");
  EXPECT_ERROR(attention(q.select(0, 0), k, k), "attention: q must be [B, T, H, D], but is f32[3,4,8]");
  EXPECT_ERROR(attention(q, k.slice(3, 1), k), "but they are f32[1,3,4,8]");
  EXPECT_ERROR(attention(q.expand({2, 3, 4, 8}), k, k), "q must be [B, T, H, D] and k [B, S, G, D]");
  EXPECT_ERROR(attention(q, k, k.slice(1, 1)), "k must be [B, S, G, D] and v [B, S, G, Dv]");
  EXPECT_ERROR(attention(q.slice(2, 1), k, k), "attention: G must divide H");
  EXPECT_ERROR(attention(q, k.slice(2, 2), k.slice(2, 2)), "attention: G must divide H");
  EXPECT_ERROR(with({.window = 2}), "attention: a window needs causal");
  EXPECT_ERROR(with({.causal = true, .window = -1}), "attention: window must not be negative, but is -1");
  for (const double scale : {kNan, kInf, 1e-60, -1e60}) EXPECT_ERROR(with({.scale = scale}), "scale must be");
  EXPECT_ERROR(with({.kv_lengths = tensor({1, 2})}), "attention: kv_lengths must be [B]");
  EXPECT_ERROR(with({.kv_lengths = tensor({1.0})}), "attention: kv_lengths must");
  EXPECT_ERROR(with({.cu_seqlens = tensor({0, 3})}), "attention: with cu_seqlens S must equal T");
  EXPECT_ERROR(attention(k, k, k, {.cu_seqlens = tensor({0, 5}), .kv_lengths = tensor({5})}),
               "attention: cu_seqlens and kv_lengths cannot be given together");
  const Tensor two = k.expand({2, 5, 2, 8});
  EXPECT_ERROR(attention(two, two, two, {.cu_seqlens = tensor({0, 5})}), "with cu_seqlens B must be 1");

  EXPECT_ERROR(reference::attention(q.slice(2, 1), k, k), "reference::attention: q, k and v must be");
  EXPECT_ERROR(reference::attention(q, k, k, {.window = 2}), "window must be 0, or positive with causal");
  EXPECT_ERROR(reference::attention(q, k, k, {.kv_lengths = tensor({6})}), "kv_lengths must be from 0 to 5");
  EXPECT_ERROR(reference::attention(q, k, k, {.cu_seqlens = tensor({0, 3})}), "needs S to equal T");
  EXPECT_ERROR(reference::attention_backward(k, q, k, k), "dy must be [1,3,4,8], but is f32[1,5,2,8]");
}

}  // namespace
}  // namespace backreel::testing

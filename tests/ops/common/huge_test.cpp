// Tensors of more than 2^31 elements, where a 32-bit offset would wrap. They are sized for an 80 GB card.
#include "tests/ops/rwkv/rwkv7_testing.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr int64_t kWidth = 64;
constexpr int64_t kRows = (int64_t{1} << 25) + 1000;

Tensor huge_matrix(Device device) { return normal({kRows, kWidth}, device, bf16); }

Tensor on_rows(const Tensor& matrix, const Tensor& rows) { return index_select(matrix.detach(), 0, rows); }

// Past element 2^31, and read through a view, so that it does not rest on index_select.
Tensor last_rows(const Tensor& matrix) { return matrix.detach().slice(0, -100, matrix.size(0)); }

int64_t count_differences(const Tensor& a, const Tensor& b) { return sum(a != b).item<int64_t>(); }

GPU_TEST("huge: gmm [slow]") {
  const Tensor a = leaf(huge_matrix(device));
  const Tensor b = leaf(normal({2, kWidth, kWidth}, device, bf16));
  const Tensor dy = huge_matrix(device);
  const Tensor sizes = integers({kRows - 100, 100}, device);
  const Tensor out = gmm(a, b, sizes);
  out.backward(dy);

  const Tensor only_last = tensor({0, 100});
  const reference::GmmGrads expected = reference::gmm_backward(last_rows(dy), last_rows(a), b, only_last);
  expect_rounded(last_rows(out), reference::gmm(last_rows(a), b, only_last));
  expect_rounded(last_rows(a.grad()), expected.da);
  expect_rounded(b.grad().select(0, 1), expected.db.select(0, 1));

  const NoGrad no_grad;
  const Tensor rows = sampled_rows(kRows - 100);
  expect_rounded(on_rows(out, rows), reference::gmm(on_rows(a, rows), b, tensor({258, 0})));
  const Tensor gap = abs(out - with_plain_kernels([&] { return gmm(a, b, sizes); }));
  CHECK(sum(gap > (abs(out) * 0x1p-7) + 1e-3).item<int64_t>() == 0);
  const Tensor first_db = matmul(a.slice(0, 0, -100).transpose(0, 1), dy.slice(0, 0, -100));
  CHECK(error_ratio(b.grad().select(0, 0), first_db) < 0.01);
}

// The tokens, the pre-activation and the experts' outputs all pass 2^31 elements.
GPU_TEST("huge: moe [slow]") {
  const Tensor x = leaf(huge_matrix(device));
  const Tensor experts = (arange(kRows, {.device = device}) >= kRows - 100).to(i32).unsqueeze(1);
  const Tensor weights = leaf(normal({kRows, 1}, device));
  const Tensor gate_up = leaf(normal({2, kWidth, kWidth}, device, bf16) / 8);
  const Tensor down = leaf(normal({2, kWidth, kWidth / 2}, device, bf16) / 8);
  const Tensor dy = huge_matrix(device);
  const Tensor y = moe(x, experts, weights, gate_up, down);
  y.backward(dy);

  for (const Tensor& rows : {sampled_rows(kRows - 100), arange(kRows - 100, kRows)}) {
    const Tensors in{on_rows(x, rows), on_rows(experts, rows), on_rows(weights, rows)};
    const auto expected = reference::moe_backward(on_rows(dy, rows), in[0], in[1], in[2], gate_up, down);
    CHECK(error_ratio(on_rows(y, rows), reference::moe(in[0], in[1], in[2], gate_up, down)) < 0.01);
    CHECK(error_ratio(on_rows(x.grad(), rows), expected.dx) < 0.01);
    CHECK(error_ratio(on_rows(weights.grad(), rows), expected.dweights) < 0.01);
    if (rows.numel() != 100) continue;
    CHECK(error_ratio(gate_up.grad().select(0, 1), expected.dgate_up.select(0, 1)) < 0.01);
    CHECK(error_ratio(down.grad().select(0, 1), expected.ddown.select(0, 1)) < 0.01);
  }
}

GPU_TEST("huge: token_shift [slow]") {
  const Tensor dy = huge_matrix(device);
  const Tensor values = huge_matrix(device);
  with_each_kernel(device, [&] {
    const Tensor x = leaf(values.unsqueeze(0));
    const Shifted shifted = token_shift_cached(x, {.cu_seqlens = integers({0, kRows - 100, kRows}, device)});
    shifted.y.backward(dy.unsqueeze(0));
    const Tensor y = shifted.y.detach().squeeze(0);
    expect_exact(last_rows(y), reference::token_shift(last_rows(values).unsqueeze(0)).y.squeeze(0));
    expect_exact(last_rows(x.grad().squeeze(0)),
                 reference::token_shift_backward(last_rows(dy).unsqueeze(0)).dx.squeeze(0));
    expect_exact(shifted.cache, on_rows(values, tensor({kRows - 101, kRows - 1})));
    CHECK(count_differences(y.slice(0, 1, -100), values.slice(0, 0, -101) - values.slice(0, 1, -100)) == 0);
  });
}

GPU_TEST("huge: rwkv7's tokens [slow]") {
  // Inputs share their memory, to leave room for the results.
  const Tensor x = normal({129, 4096, 64, kWidth}, device, bf16);
  const Tensor b = normalize(normal(x.shape(), device, bf16), 3);
  rwkv::expect_large_case_right(
      {.in = {x, sigmoid(x) * -0.6, b, x, b * -0.5, b, {}}, .dy = x, .dstate_out = {}});
}

GPU_TEST("huge: rwkv7's states [slow]") {
  rwkv::Case c = rwkv::normal_case({.batch = 8200, .length = 1, .heads = 64}, device, bf16);
  c.dstate_out = {};
  rwkv::expect_large_case_right(c);
}

GPU_TEST("huge: nearest [slow]") {
  const Tensor many = huge_matrix(device);
  const Tensor few = normal({3, kWidth}, device, bf16);
  const Tensor rows = sampled_rows(kRows);
  with_each_kernel(device, [&] {
    expect_same_bits(on_rows(nearest(many, few), rows), reference::nearest(on_rows(many, rows), few));
    const Tensor ids = (arange(kRows, {.device = device}) >= kRows - 100).to(i32);
    expect_same_bits(nearest(last_rows(many), many, last_rows(ids), ids), arange(kRows - 100, kRows));
  });
}

GPU_TEST("huge: knn [slow]") {
  const Tensor many = leaf(huge_matrix(device));
  const Tensor few = normal({3, kWidth}, device, bf16);
  const Tensor rows = sampled_rows(kRows);
  const Knn found = knn(many, few, 2, {.metric = Metric::cosine});
  sum(found.distances).backward();
  const Tensor x = on_rows(many.detach(), rows);
  expect_same_bits(on_rows(found.indices, rows),
                   reference::knn(x, few, 2, {.metric = Metric::cosine}).indices);
  expect_rounded(on_rows(many.grad(), rows),
                 reference::knn_backward(ones({x.size(0), 2}), x, few, 2, {.metric = Metric::cosine}).dx);
  expect_same_bits(KnnIndex(many).search(last_rows(many.detach()), 2).indices.select(1, 0),
                   arange(kRows - 100, kRows));
}

GPU_TEST("huge: topk [slow]") {
  const Tensor x = huge_matrix(device);
  expect_same_bits(last_rows(topk(x, 2).indices), reference::topk(last_rows(x), 2).indices);

  const Tensor row = x.reshape({-1});
  row.select(0, -1).fill_(50);
  row.select(0, -70).fill_(60);
  expect_same_bits(topk(row, 2).indices, tensor({row.numel() - 70, row.numel() - 1}));
}

GPU_TEST("huge: elementwise ops, copies and reductions [slow]") {
  const Tensor x = huge_matrix(device);
  const Tensor tail = last_rows(x).clone();
  const Tensor gain = normal({kWidth}, device, bf16);
  CHECK(error_ratio(tail, x.slice(0, 900, 1000)) > 1);  // The generator has not wrapped.
  expect_exact(last_rows(silu(x * gain)), silu(tail * gain));
  expect_exact(last_rows(x.transpose(0, 1).to(f16).transpose(0, 1)), tail.to(f16));
  expect_exact(last_rows(cat({x, tail}, 0)), tail);
  expect_exact(on_rows(x, arange(kRows - 100, kRows)), tail);
  expect_exact(last_rows(sum(x, 1)), sum(tail, 1));
  expect_exact(last_rows(softmax(x, 1)), softmax(tail, 1));
  expect_exact(last_rows(rms_norm(x, gain)), rms_norm(tail, gain));
  const Tensor square_matrix = x.slice(0, 0, kWidth);
  expect_rounded(last_rows(matmul(x, square_matrix)), matmul(tail.to(f64), square_matrix.to(f64)));

  CHECK(sum(abs(x) >= 0).item<int64_t>() == kRows * kWidth);
  x.reshape({-1}).select(0, -5).fill_(100);
  CHECK(argmax(x).item<int64_t>() == x.numel() - 5);
}

GPU_TEST("huge: comparing needs little memory and finds the last element [slow]") {
  const Tensor expected = zeros({1}, {.dtype = u8, .device = device}).expand({kRows, kWidth});
  const Tensor actual = expected.clone();
  actual.select(0, -1).select(0, -1).fill_(3);
  const size_t live = memory_stats(device).live_bytes;
  reset_peak_memory(device);
  EXPECT_ERROR(assert_equal(actual, expected), "worst absolute difference 3 at index [33555431,63]");
  CHECK(memory_stats(device).peak_bytes - live < size_t{64} << 20U);
}

}  // namespace
}  // namespace backreel::testing

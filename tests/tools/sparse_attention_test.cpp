// backreel-check's commands for the indexer and for sparse attention.
#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

Command indexer_inputs(const std::string& op, Device device, DType dtype) {
  return {{op},
          {{"q", leaf(normal({2, 9, 3, 16}, device, dtype))},
           {"k", leaf(normal({2, 40, 16}, device, dtype))},
           {"weights", leaf(normal({2, 9, 3}, device, dtype))}}};
}

Command with_scores(const Command& inputs, const Tensor& dscores) {
  const Tensors in{leaf(inputs.tensors.at("q").detach()), leaf(inputs.tensors.at("k").detach()),
                   leaf(inputs.tensors.at("weights").detach())};
  const Tensor scores = indexer_scores(in[0], in[1], in[2]);
  const Tensor upstream = dscores.to(scores.dtype());
  scores.backward(upstream);
  return inputs.with({{"dscores", upstream},
                      {"scores", scores.detach()},
                      {"dq", in[0].grad()},
                      {"dk", in[1].grad()},
                      {"dweights", in[2].grad()}});
}

// One query, whose scores are the keys.
Command selection_among(const std::vector<double>& keys, DType dtype, const std::vector<int>& indices) {
  return {{"indexer_topk"},
          {{"q", ones({1, 1, 1, 1}, {.dtype = dtype})},
           {"k", tensor(keys).reshape({1, -1, 1}).to(dtype)},
           {"weights", ones({1, 1, 1}, {.dtype = dtype})},
           {"indices", tensor(indices).reshape({1, 1, 1, -1})}}};
}

// The last query lists nothing, and none lists the last key.
Command attention_inputs(Device device, DType dtype, int64_t lists = 2) {
  const Tensor indices = randint(-1, 29, {2, 7, lists, 12});
  indices.select(1, -1).fill_(-1);
  return {{"sparse_attention"},
          {{"q", normal({2, 7, 4, 24}, device, dtype)},
           {"k", normal({2, 30, 2, 24}, device, dtype)},
           {"v", normal({2, 30, 2, 16}, device, dtype)},
           {"dy", normal({2, 7, 4, 16}, device, dtype)},
           {"indices", indices}}};
}

TensorMap attention_results(const Command& inputs, const SparseAttentionOptions& options = {}) {
  const TensorMap& in = inputs.tensors;
  const Tensor q = leaf(in.at("q").detach());
  const Tensor k = leaf(in.at("k").detach());
  const Tensor v = in.contains("v") ? leaf(in.at("v").detach()) : k.slice(3, 0, 16);
  const Tensor y = sparse_attention(q, k, v, in.at("indices"), options);
  y.backward(in.at("dy"));
  return {{"y", y.detach()}, {"dq", q.grad()}, {"dk", k.grad()}, {"dv", v.grad()}};
}

DEVICE_TEST("backreel-check: indexer_scores passes right results, and fails wrong ones") {
  for (const DType dtype : kFloats) {
    const Command right =
        with_scores(indexer_inputs("indexer_scores", device, dtype), normal({2, 9, 40, 1}, device, f32));
    right.expect(kPasses, "PASSED");
    for (const std::string name : {"scores", "dq", "dk", "dweights"}) {
      const Tensor values = right.tensors.at(name);
      right.with({{name, with_wrong_last(values, 100)}}).expect(kFails, name + ": 1 of");
      right.with({{name, values * (dtype == bf16 ? 1.1 : 1.02)}}).expect(kFails, name + ": ");
    }
    right.with({{"dq", with_wrong_last(right.tensors.at("dq"), kNan)}}).expect(kFails, "dq: 1 of");
  }
}

CPU_TEST("backreel-check: indexer_scores judges only the windows, and its bad input") {
  const Tensor starts = full({2, 9}, 3, {.dtype = i32});
  const Tensor ends = arange(32, 41).expand({2, 9});
  const Tensor inside = ((arange(40) >= 3) & (arange(40) < ends.unsqueeze(2))).unsqueeze(3);
  const Tensor dscores = randn({2, 9, 40, 1});
  const Command all = with_scores(indexer_inputs("indexer_scores", device, f32), where(inside, dscores, 0));
  const Tensor masked = where(inside, all.tensors.at("scores"), kNan);
  const Command right =
      all.with({{"scores", masked}, {"dscores", dscores}, {"starts", starts}, {"ends", ends}});
  right.expect(kPasses);
  right.with({{"starts", starts - 1}}).expect(kFails, "scores: 18 of");
  right.with({{"ends", ends + 1}}).expect(kFails, "scores: 16 of");
  right.with({{"scores", masked.squeeze(3)}}).expect(kFails, "should be floats of shape [2,9,40,1]");
  right.with({{"ends", starts}}).expect(kRefuses, "no window holds a key");
  right.with({{"ends", ends.select(0, 0)}}).expect(kRefuses, "ends must be integers of shape [2,9]");
  right.with({{"dscores", dscores.squeeze(3)}}).expect(kRefuses, "dscores must be [2,9,40,1]");
  right.with({{"weights", ones({2, 9, 4})}}).expect(kRefuses, "q, k and weights must be");
}

CPU_TEST("backreel-check: indexer_scores allows either slope only where a product is zero within rounding") {
  const auto with_slope = [](float second, float slope) {
    const Tensor k = tensor({1.0F, second}).reshape({1, 1, 2});
    return Command{{"indexer_scores"},
                   {{"q", ones({1, 1, 1, 2})},
                    {"k", k},
                    {"weights", ones({1, 1, 1})},
                    {"dscores", ones({1, 1, 1, 1})},
                    {"dq", k.unsqueeze(2) * slope},
                    {"dk", full({1, 1, 2}, slope)}}};
  };
  for (const float slope : {0.0F, 1.0F}) with_slope(-1.000001F, slope).expect(kPasses);
  with_slope(-1.001F, 0).expect(kPasses);
  with_slope(-1.001F, 1).expect(kFails, "dk: 2 of");
  with_slope(-0.999F, 0).expect(kFails, "dq: 2 of");
}

DEVICE_TEST("backreel-check: indexer_topk passes the selection of right scores, even rounded ones") {
  const Tensor ends = arange(4, 40, 4).expand({2, 9});
  for (const DType dtype : kFloats) {
    const Command inputs = indexer_inputs("indexer_topk", device, dtype).with({{"ends", ends}});
    const Tensor scores =
        indexer_scores(inputs.tensors.at("q"), inputs.tensors.at("k"), inputs.tensors.at("weights"));
    inputs.with({{"indices", topk_selector(scores.to(dtype), {}, ends, 6)}}).expect(kPasses);
    inputs.with({{"indices", topk_selector(-scores, {}, ends, 6)}}).expect(kFails, "but lacks");
    inputs.with({{"indices", topk_selector(scores, {}, ends + 1, 6)}}).expect(kFails, "entries of -1");
  }
}

CPU_TEST("backreel-check: indexer_topk allows a worse key only as far as the scores may be off") {
  const std::vector<double> keys{4, 1, 1.0078125, 0.75, 1.25};
  const Command near = selection_among(keys, bf16, {0, 1, 4});
  near.expect(kPasses, "1 row has a worse choice");
  near.with({}, {"--strict"}).expect(kFails, "--strict refuses");
  near.with({}, {"--precision", "f32"}).expect(kFails, "has 1 (score 1), but lacks 2 (score 1.0078125)");
  near.with({}, {"--atol", "0.004"}).expect(kPasses);
  near.with({}, {"--rtol", "0.003"}).expect(kFails);
  selection_among(keys, f32, {0, 1, 4}).expect(kFails);
  selection_among(keys, bf16, {0, 3, 4}).expect(kFails, "has 3 (score 0.75)");
  // One near-tie does not excuse a second, worse swap.
  selection_among(keys, bf16, {1, 3, 4}).expect(kFails, "but lacks 0 (score 4)");
  selection_among({1, kNan, 1}, bf16, {0, 2}).expect(kFails, "but lacks 1");
  selection_among({1, 1 + 1e-7}, f32, {0}).expect(kPasses);
  selection_among({1, 1 + 1e-7}, f64, {0}).expect(kFails);
}

DEVICE_TEST(
    "backreel-check: sparse_attention passes right results, and needs exact zeros where nothing is listed") {
  for (const DType dtype : kFloats) {
    const Command inputs = attention_inputs(device, dtype, element_size(dtype) == 2 ? 2 : 1);
    const Command right = inputs.with(attention_results(inputs));
    right.expect(kPasses, "PASSED");
    for (const std::string name : {"y", "dq", "dk", "dv"}) {
      const Tensor values = right.tensors.at(name);
      right.with({{name, with_wrong_last(values, 1e-4)}}).expect(kFails, name + ": 1 of");
      right.with({{name, values * (dtype == bf16 ? 1.2 : 1.03)}}).expect(kFails, name + ": ");
    }
  }
}

CPU_TEST(
    "backreel-check: sparse_attention fails a lost slot and a lost repeat, and passes long runs of one key") {
  Command inputs = attention_inputs(device, bf16);
  inputs.tensors["indices"] = tensor({3, 3, 5, 8}).expand({2, 7, 1, 4});
  for (const Tensor& other : {tensor({3, 3, 5, -1}), tensor({3, -1, 5, 8})}) {
    for (const auto& [name, values] :
         attention_results(inputs.with({{"indices", other.expand({2, 7, 1, 4})}}))) {
      inputs.with({{name, values}}).expect(kFails, name + ": ");
    }
  }
  for (const int64_t keys : {1, 2}) {
    inputs.tensors["indices"] = randint(0, keys, {2, 7, 1, 500});
    inputs.with(attention_results(inputs)).expect(kPasses);
  }
}

CPU_TEST("backreel-check: sparse_attention's scale, values that are a view of k, and its bad input") {
  const Command inputs = attention_inputs(device, bf16);
  const Command scaled = inputs.with(attention_results(inputs, {.scale = 0.1}));
  scaled.with({}, {"--scale", "0.1"}).expect(kPasses);
  scaled.expect(kFails, "y: ");

  const Command latent = inputs.with({{"v", {}}});
  const Command right = latent.with(attention_results(latent));
  right.expect(kPasses, "v: taken to be the first 16 columns of k");
  right.with({{"dy", {}}, {"dq", {}}, {"dk", {}}}).expect(kPasses);
  const TensorMap apart = attention_results(inputs.with({{"v", inputs.tensors.at("k").slice(3, 0, 16)}}));
  right.with({{"dk", apart.at("dk")}}).expect(kFails, "dk: ");
  right.with({{"dv", apart.at("dv")}}).expect(kRefuses, "to check dv it must also hold v");
  right.with({{"dy", ones({2, 7, 4, 25})}}).expect(kRefuses, "with a Dv up to D");
  right.with({{"indices", inputs.tensors.at("indices") + 20}})
      .expect(kRefuses, "indices must be from -1 to 29");
  right.with({{"indices", inputs.tensors.at("indices").select(2, 0)}}).expect(kRefuses, "[B, T, G, count]");
}

}  // namespace
}  // namespace backreel::testing::checking

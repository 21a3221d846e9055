#include <backreel/elementwise.h>
#include <backreel/linear_cross_entropy.h>
#include <backreel/matmul.h>

#include <set>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"
#include "bench/harness/floors.h"
#include "bench/ops/layer.h"

namespace bench {
namespace {

constexpr double kWeightDeviation = 0.02;
constexpr std::int64_t kAlignedClasses = 128;

// In elementary ops and in f32, a chunk of the tokens at a time: the reference would take hours.
br::Tensors composed_answer(const br::Tensors& inputs, const br::Tensor& targets) {
  constexpr std::int64_t kChunkTokens = 1024;
  const br::Tensor x = inputs[0].to(br::f32).detach().set_requires_grad();
  const br::Tensor weight = inputs[1].to(br::f32).detach().set_requires_grad();
  br::Tensor loss = br::zeros({}, x.options());
  for (std::int64_t start = 0; start < x.size(0); start += kChunkTokens) {
    const auto chunk = [&](const br::Tensor& all) { return all.slice(0, start, start + kChunkTokens); };
    const br::Tensor logits = br::matmul(chunk(x), weight.transpose(0, 1));
    const br::Tensor share =
        br::cross_entropy(logits, chunk(targets), {br::Reduction::sum}) / static_cast<double>(x.size(0));
    share.backward();
    loss = loss + share.detach();
  }
  return {loss, x.grad(), weight.grad()};
}

void check(const br::Tensors& inputs, const br::Tensor& targets, const br::Tensors& answer) {
  const br::Tensors expected = composed_answer(inputs, targets);
  require_near("the loss", answer[0], expected[0]);
  require_near("dx", answer[1], expected[1]);
  require_near("the weight's gradient", answer[2], expected[2]);

  // Elsewhere the targets' own terms would hide a wrong softmax.
  const Sizes drawn = targets.to_vector<std::int64_t>();
  const std::set<std::int64_t> used(drawn.begin(), drawn.end());
  Sizes unused = sample_positions(inputs[1].size(0), {}, 256);
  std::erase_if(unused, [&](std::int64_t row) { return used.contains(row); });
  if (unused.empty()) return;
  require_near("the gradient of classes that are no target", pick(answer[2], 0, unused),
               pick(expected[2], 0, unused));
}

Fixture set_up(const Case& c, Machine& machine) {
  const std::int64_t tokens = c.shape[0];
  const std::int64_t width = c.shape[1];
  const std::int64_t classes = c.shape[2];
  const br::Options data{.dtype = c.dtype, .device = machine.device()};
  const br::Tensors inputs{br::randn({tokens, width}, data),
                           br::randn({classes, width}, data) * kWeightDeviation};
  const br::Tensor targets = br::randint(0, classes, {tokens}, {.device = machine.device()});
  const auto layer_of = [&](const br::Function& loss) {
    return Layer{loss, inputs, br::ones_like(loss(inputs))};
  };
  const Layer fused =
      layer_of([targets](const br::Tensors& in) { return br::linear_cross_entropy(in[0], in[1], targets); });
  const Layer composed = layer_of(
      [targets](const br::Tensors& in) { return br::cross_entropy(br::linear(in[0], in[1]), targets); });

  const br::Tensor aligned =
      br::randn({rounded_up(classes, kAlignedClasses), width}, data) * kWeightDeviation;
  return {.answer = fused,
          .check = [inputs, targets](const br::Tensors& answer) { check(inputs, targets, answer); },
          .passes = {fused.as_pass(), composed.as_pass("composed")},
          .floors = {product_floor(inputs[0], aligned.transpose(0, 1), true, machine)},
          .work = {6 * static_cast<double>(tokens * width) * static_cast<double>(classes), Work::Unit::flop}};
}

}  // namespace

Benchmark head_benchmark() {
  constexpr auto kCpu = Workload::SizedFor::cpu;
  return {.name = "head",
          .summary = "Forward and backward of linear_cross_entropy, and of linear and cross_entropy apart",
          .axes = {"tokens", "width", "classes"},
          .variants = {"normal"},
          .default_variants = {"normal"},
          .default_gpu_dtypes = {br::bf16},
          .workloads = {{"granite", {16384, 1024, 49155}},
                        {"qwen3", {16384, 2048, 151936}},
                        {"odd", {8191, 776, 50257}},
                        {"cpu-smollm", {512, 576, 49152}, kCpu},
                        {"cpu-odd", {1001, 200, 10007}, kCpu}},
          .set_up = set_up};
}

}  // namespace bench

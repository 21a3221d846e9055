#include "bench/ops/layer.h"

#include <backreel/elementwise.h>
#include <backreel/memory.h>
#include <backreel/reductions.h>

#include <cmath>

#include "bench/harness/checking.h"
#include "bench/harness/format.h"

namespace bench {
namespace {

double root_mean_square(const br::Tensor& x) { return std::sqrt(br::mean(br::square(x)).item<double>()); }

}  // namespace

std::vector<Workload> forward_and_both(const std::vector<Workload>& workloads) {
  std::vector<Workload> all;
  for (const Workload& workload : workloads) {
    if (workload.switches.empty()) all.emplace_back(workload).switches = {kForward};
    all.push_back(workload);
  }
  return all;
}

br::Tensor causal_window_ends(std::int64_t batch, std::int64_t queries, std::int64_t keys,
                              br::Device device) {
  const br::Tensor ends = br::arange(keys - queries + 1, keys + 1, {.dtype = br::i32, .device = device});
  return ends.expand({batch, queries}).contiguous();
}

br::Tensors Layer::operator()() const {
  if (!dy.defined()) return {function(inputs)};
  br::Tensors leaves;
  for (const br::Tensor& input : inputs) leaves.push_back(input.detach().set_requires_grad());
  const br::Tensor out = function(leaves);
  out.backward(dy);
  br::Tensors answer{out.detach()};
  for (const br::Tensor& leaf : leaves) answer.push_back(leaf.grad());
  return answer;
}

Call Layer::as_pass(const std::string& name) const {
  const br::Device device = inputs[0].device();
  const std::size_t before = br::memory_stats(device).live_bytes;
  br::reset_peak_memory(device);
  (*this)();
  std::size_t peak = br::memory_stats(device).peak_bytes - before + bytes_of(dy).size();
  for (const br::Tensor& input : inputs) peak += bytes_of(input).size();
  return {.name = name, .run = *this, .memory = Memory{.peak = peak}};
}

void require_near(const std::string& what, const br::Tensor& actual, const br::Tensor& expected,
                  double slack) {
  const br::Tensor wanted = expected.to(actual.device()).to(br::f32);
  const double error = root_mean_square(actual.to(br::f32) - wanted);
  // What cancels to exactly 0 in theory does so from terms of about 1.
  const double size = root_mean_square(wanted);
  const double scale = slack * (size > 0 ? size : 1);
  double limit = 1e-4 * scale;
  if (actual.dtype() == br::bf16) limit = 1e-2 * scale;
  if (actual.dtype() == br::f16) limit = (2e-3 * scale) + 0x1p-24;  // Gradients may be subnormal.
  if (error <= limit) return;
  throw WrongAnswer(
      text("wrong answer in ", what, ": its root mean square error is ", error, ", over ", limit));
}

}  // namespace bench

#include <backreel/autograd.h>
#include <backreel/reference.h>
#include <backreel/token_shift.h>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/draws.h"

namespace bench {
namespace {

constexpr std::int64_t kPackedSequences = 64;

// What a variant does not use is undefined.
struct Operands {
  br::Tensor x, dy, boundaries = {}, cache = {}, dcache_out = {};

  // y, and the new cache if there is one.
  br::Tensors forward() const {
    if (!cache.defined()) return {br::token_shift(x, boundaries)};
    const br::Shifted shifted = br::token_shift_cached(x, {.cu_seqlens = boundaries, .cache = cache});
    return {shifted.y, shifted.cache};
  }

  // dx, and dcache if there is one.
  br::Tensors take_gradients() {
    br::Tensors gradients{x.grad()};
    x.clear_grad();
    if (!cache.defined()) return gradients;
    gradients.push_back(cache.grad());
    cache.clear_grad();
    return gradients;
  }
};

Operands make_operands(const Case& c, br::Device device) {
  const br::Options data{.dtype = c.dtype, .device = device};
  const bool packed = c.variant.starts_with("packed");
  const br::Shape shape = packed ? br::Shape{1, c.shape[0] * c.shape[1], c.shape[2]} : br::Shape(c.shape);
  Operands in{.x = br::randn(shape, data).set_requires_grad(), .dy = br::randn(shape, data)};
  if (packed) {
    in.boundaries =
        br::tensor(draw_boundaries(shape[1], kPackedSequences), {.dtype = br::i32, .device = device});
  }
  if (c.variant.ends_with("cached")) {
    in.cache = br::randn({packed ? kPackedSequences : shape[0], shape[2]}, data).set_requires_grad();
    in.dcache_out = br::randn(in.cache.shape(), data);
  }
  return in;
}

// Features do not mix, so a few of them can be followed through every token and boundary.
void check(const Operands& in, const br::Tensors& answer) {
  const Sizes features = sample_positions(in.x.size(2));
  const auto sample = [&](const br::Tensor& tensor) { return pick(tensor, -1, features); };
  const auto [y, cache] =
      br::reference::token_shift(sample(in.x), {.cu_seqlens = in.boundaries, .cache = sample(in.cache)});
  const auto [dx, dcache] =
      br::reference::token_shift_backward(sample(in.dy), sample(in.dcache_out), in.boundaries);
  require_close("y", sample(answer[0]), y);
  require_close("dx", sample(answer[in.cache.defined() ? 2 : 1]), dx);
  if (!in.cache.defined()) return;
  require_close("the new cache", sample(answer[1]), cache);
  require_close("dcache", sample(answer[3]), dcache);
}

Fixture set_up(const Case& c, Machine& machine) {
  const Operands in = make_operands(c, machine.device());

  // A custom op that launches nothing passes each output its gradient, so that backward is timed alone.
  const br::Tensor one = br::scalar(1, {.dtype = c.dtype, .device = machine.device()});
  const br::Tensor root = br::record("seed", in.forward(), one, [in](const br::Tensor&) {
    return in.cache.defined() ? br::Tensors{in.dy, in.dcache_out} : br::Tensors{in.dy};
  });
  auto backward = [leaves = in, root, one]() mutable {
    root.backward(one, {.retain_tape = true});
    return leaves.take_gradients();
  };
  const auto outputs_and_gradients = [in, backward]() mutable {
    br::Tensors answer = in.forward();
    for (const br::Tensor& gradient : backward()) answer.push_back(gradient);
    return answer;
  };
  return {.answer = outputs_and_gradients,
          .check = [in](const br::Tensors& answer) { check(in, answer); },
          .passes = {{"forward", [in] { in.forward(); }}, {"backward", backward}},
          .floors = {{"copy", [x = in.x, &machine] { machine.copy(x, br::empty_like(x)); }}},
          .work = {2 * static_cast<double>(bytes_of(in.x).size()), Work::Unit::byte},
          .group_sizes =
              in.boundaries.defined() ? lengths_between(in.boundaries.to_vector<std::int64_t>()) : Sizes{}};
}

}  // namespace

Benchmark token_shift_benchmark() {
  const Names variants{"plain", "cached", "packed", "packed-cached"};
  return {.name = "token_shift",
          .summary = "Forward and backward of the token shift, each by itself",
          .axes = {"batch", "tokens", "width"},
          .variants = variants,
          .default_variants = variants,
          .default_gpu_dtypes = {br::f32, br::bf16},
          .workloads = {{"short", {4, 512, 2560}},
                        {"medium", {4, 4100, 2560}},
                        {"long", {4, 8192, 4096}},
                        {"decode", {64, 1, 4096}},
                        {"cpu-short", {4, 512, 2560}, Workload::SizedFor::cpu}},
          .set_up = set_up};
}

}  // namespace bench

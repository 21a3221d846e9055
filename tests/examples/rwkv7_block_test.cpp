#include "examples/train_language_model/rwkv7_block.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("RWKV-7 block: it starts silent, with orthogonal projections") {
  const lm::Rwkv7Block block({.width = 96, .head_width = 32}, f32, device);
  const Tensor x = normal({2, 3, 96}, device);
  expect_exact(block(x, {}).y, zeros_like(x));
  const Tensor weight = block.parameters().at("r_proj.weight");
  expect_rounded(linear(weight, weight), tril(triu(ones_like(weight))));
  CHECK_THROWS_WITH(lm::Rwkv7Block({.width = 96}, f32, device),
                    "RWKV-7 needs whole heads of 64, but the width is 96");
}

DEVICE_TEST("RWKV-7 block: packed sequences in two pieces match each run whole, forward and backward") {
  const lm::Rwkv7Block block({.width = 16, .head_width = 8, .layer = 1, .layers = 2}, f64, device);
  for (const auto& [name, parameter] : block.parameters()) {
    parameter.detach().copy_(0.3 * normal(parameter.shape(), device, f64));
  }
  expect_like_unfused(
      [&](const Tensors& in) {
        lm::Rwkv7Block::State state;
        Tensors pieces;
        for (const auto& [begin, end] : {std::pair{0, 3}, {3, 7}}) {
          const int length = end - begin;
          const auto result = block(in[0].slice(1, begin, end).reshape({1, -1, 16}),
                                    {.v_first = in[1].slice(1, begin, end).reshape({1, -1, 2, 8}),
                                     .cu_seqlens = tensor({0, length, 2 * length}),
                                     .state = state});
          state = result.state;
          pieces.push_back(result.y.reshape({2, -1, 16}));
        }
        return cat(pieces, 1);
      },
      [&](const Tensors& in) { return block(in[0], {.v_first = in[1]}).y; },
      {normal({2, 7, 16}, device, f64), normal({2, 7, 2, 8}, device, f64)});
}

}  // namespace
}  // namespace backreel::testing

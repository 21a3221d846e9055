#include <backreel/backreel.h>

#include <cmath>
#include <cstdlib>

#include "tests/api/as_a_user.h"

namespace {

namespace passes = br::passes;

TEST_CASE("API: running in another framework [cpu]") {
  std::size_t lent = 0;
  const auto allocate = [&](std::size_t bytes) {
    lent += bytes;
    return std::shared_ptr<void>(std::aligned_alloc(256, (bytes + 255) / 256 * 256), std::free);
  };
  const br::Framework framework{.device = br::Device::cpu(), .stream = nullptr, .allocate = allocate};
  const br::Tensor out = br::empty({});
  br::run_in_framework(framework, {out}, [] { return br::Tensors{br::sum(br::ones({1000}))}; });
  CHECK((out.item<double>() == 1000 && lent >= 4000));

  const br::Tensor x = br::full({1}, 3, {.requires_grad = true});
  br::copy_on_save(x);
  const br::Tensor y = br::square(x);
  *x.data<float>() = 0;
  y.backward();
  CHECK(values(x.grad()) == Values{6});
}

TEST_CASE("API: a handler for running out of memory [slow] [cpu]") {
  static int calls = 0;
  br::set_out_of_memory_handler([] { ++calls; });
  CHECK_THROWS_AS(br::empty({1LL << 50}), br::OutOfMemory);
  br::set_out_of_memory_handler(nullptr);
  CHECK_THROWS_AS(br::empty({1LL << 50}), br::OutOfMemory);
  CHECK(calls == 1);
}

TEST_CASE("API: the passes of gmm, moe and token_shift [cpu]") {
  const br::Tensor one = br::ones({1, 1});
  const br::Tensor matrix = br::full({1, 1, 1}, 3);
  const passes::Needs needs{true, false};
  const br::Tensors of_gmm = passes::gmm_backward(one, one, matrix, br::tensor({1}), {}, needs);
  CHECK((values(of_gmm[0]) == Values{3} && !of_gmm[1].defined()));

  const br::Tensor experts = br::tensor({0}, {1, 1});
  const br::MoeOptions options{.activation = br::ExpertActivation::squared_relu};
  const br::Tensors out = passes::moe(one, experts, one, matrix, matrix, options, true);
  const br::Tensors of_moe =
      passes::moe_backward(one, out[1], one, experts, one, matrix, matrix, options, {true, true, true, true});
  CHECK((values(out[0]) == Values{27} && values(of_moe[0]) == Values{54} && values(of_moe[3]) == Values{9}));

  const br::Tensors of_shift = passes::token_shift_backward(matrix, one, {}, {true, true});
  CHECK((values(of_shift[0]) == Values{-2} && values(of_shift[1]) == Values{3}));
}

TEST_CASE("API: the passes of attention, rwkv7 and the head [cpu]") {
  const br::Tensor x = br::full({1, 1, 1, 1}, 2);
  const br::Tensors dense = passes::attention(x, x, x, {}, true);
  CHECK(values(passes::attention_backward(x, dense[0], dense[1], x, x, x, {}, {false, false, true})[2]) ==
        Values{2});
  const br::Tensor key = br::zeros({1, 1, 1, 1}, {.dtype = br::i32});
  const br::Tensors sparse = passes::sparse_attention(x, x, x, key, {}, true);
  CHECK(values(passes::sparse_attention_backward(x, sparse[0], sparse[1], x, x, x, key, {}, true,
                                                 {true, true, false})[1]) == Values{2});

  const br::Tensor tokens = br::zeros({1, passes::kRwkv7Chunk + 1, 1, 1});
  CHECK(passes::rwkv7(tokens, tokens, tokens, tokens, tokens, tokens, {}, true)[2].size(0) == 1);
  CHECK(values(passes::rwkv7_backward(x, {}, {}, x, -x, x, x, x, x, {}, passes::Needs(7, true))[0]) ==
        Values{8});

  const br::Tensor row = br::ones({1, 1});
  const br::Tensor weight = br::zeros({2, 1});
  const br::Tensor target = br::tensor({1});
  const br::Tensors head = passes::linear_cross_entropy(row, weight, target, {}, {false, true});
  CHECK(head[0].item<double>() == doctest::Approx(std::log(2)));
  CHECK(head[3].size(0) == passes::padded_classes(2, br::f32, false));
  CHECK(values(passes::linear_cross_entropy_backward(br::scalar(2), {head[1], head[2], head[3]}, row, weight,
                                                     target, {}, {false, true})[1]) == Values{1, -1});
}

}  // namespace

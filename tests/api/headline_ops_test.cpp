#include <backreel/backreel.h>
#include <backreel/reference.h>

#include "tests/api/as_a_user.h"

namespace {

br::Tensor shaped(const Values& numbers, const br::Shape& shape) { return br::tensor(numbers, shape); }

TEST_CASE("API: gmm and routing [cpu]") {
  const br::Tensor x = shaped({1, -2}, {2, 1});
  const br::Tensor b = shaped({3, 4}, {2, 1, 1});
  const br::Routing routing(br::tensor({1, 0}, {2, 1}), 2);
  const br::Tensor& sizes = routing.batch_sizes();
  const br::Tensor a = routing.dispatch(x);
  const br::GmmOptions options{.trans_b = true, .allow_tf32 = false, .activation = br::Activation::none};
  CHECK(values(routing.combine(br::gmm(a, b, sizes, options), br::ones_like(x), x)) == Values{5, -8});
  CHECK(values(br::gmm(a, b, sizes, {.activation = br::Activation::relu})) == Values{0, 4});
  CHECK(values(br::gmm(a, b, sizes, {.activation = br::Activation::squared_relu})) == Values{0, 16});
  CHECK(br::gmm_kernel_name(a, b, sizes, options) == "cpu");

  CHECK(values(br::reference::gmm(a, b, sizes, options)) == Values{-6, 4});
  const br::reference::GmmGrads grads = br::reference::gmm_backward(br::ones_like(a), a, b, sizes, options);
  CHECK((values(grads.da) == Values{3, 4} && values(grads.db) == Values{-2, 1}));
}

TEST_CASE("API: the stages of RWKV-7's block [cpu]") {
  const auto head = [](double value) { return shaped({value}, {1, 1, 1, 1}); };
  const auto weight = [](double value) { return shaped({value}, {1, 1}); };
  const br::Rwkv7Projections projections{
      .w = head(0), .k = head(2), .v = head(1), .rate = head(0), .v_first = head(5), .v_share = head(0)};
  const br::Rwkv7Inputs in = br::rwkv7_inputs(projections, weight(1), weight(1));
  CHECK(values(in.w)[0] == doctest::Approx(-0.303265));
  CHECK(values(br::stack({in.k, in.v, in.a, in.b})) == Values{1, 3, -1, 0.5});
  const br::Rwkv7OutputWeights weights{.gain = weight(9), .bias = weight(1), .r_k = weight(2)};
  CHECK(values(br::rwkv7_output(head(7), head(1), in.k, in.v, head(2), weights)) == Values{14});
}

TEST_CASE("API: token shift [cpu]") {
  const br::Tensor x = shaped({1, 2, 4}, {1, 3, 1});
  const br::Tensor boundaries = br::tensor({0, 2, 3});
  CHECK(values(br::token_shift(x, boundaries)) == Values{-1, -1, -4});
  CHECK(values(br::token_mix(x, shaped({1}, {1}), boundaries)) == Values{0, 1, 0});
  const br::ShiftOptions options{.cu_seqlens = boundaries, .cache = shaped({10, 20}, {2, 1})};
  const br::Mixes mixes = br::token_mixes(x, shaped({0, 1}, {2, 1}), options);
  CHECK((values(mixes.y[1]) == Values{10, 1, 20} && values(mixes.cache) == Values{2, 4}));
  for (const br::Shifted& shifted :
       {br::token_shift_cached(x, options), br::reference::token_shift(x, options)}) {
    CHECK((values(shifted.y) == Values{9, -1, 16} && values(shifted.cache) == Values{2, 4}));
  }
  const br::reference::ShiftGrads grads = br::reference::token_shift_backward(
      shaped({1, 2, 3}, {1, 3, 1}), shaped({100, 200}, {2, 1}), boundaries);
  CHECK((values(grads.dx) == Values{1, 98, 197} && values(grads.dcache) == Values{1, 3}));
}

TEST_CASE("API: nearest [cpu]") {
  const br::Tensor x = shaped({4}, {1});
  const br::Tensor y = shaped({4, 0, 6}, {3});
  const br::Tensor batch_x = br::tensor({1});
  const br::Tensor batch_y = br::tensor({0, 1, 1});
  CHECK(values(br::nearest(x, y)) == Values{0});
  CHECK(values(br::nearest(x, y, batch_x, batch_y, br::NearestOptions{.direct = true})) == Values{2});
  CHECK(values(br::reference::nearest(x, y, batch_x, batch_y)) == Values{2});
  for (const br::Nearest& found : {br::nearest_with_distances(x, y, batch_x, batch_y),
                                   br::reference::nearest_with_distances(x, y, batch_x, batch_y)}) {
    CHECK((values(found.squared_distances) == Values{4} && values(found.indices) == Values{2}));
  }
  const br::reference::NearestGrads grads =
      br::reference::nearest_backward(br::ones_like(x), x, y, batch_x, batch_y);
  CHECK((values(grads.dx) == Values{-4} && values(grads.dy) == Values{0, 0, 4}));
}

TEST_CASE("API: knn [cpu]") {
  const br::Tensor x = shaped({4}, {1});
  const br::Tensor y = shaped({4, -1, 6}, {3});
  const br::KnnOptions options{.batch_x = br::tensor({1}),
                               .batch_y = br::tensor({1, 1, 1}),
                               .metric = br::Metric::euclidean,
                               .exclude_self = true,
                               .direct = true};
  for (const br::Knn& found : {br::knn(x, y, 2, options), br::reference::knn(x, y, 2, options)}) {
    CHECK((values(found.distances) == Values{4, 25} && values(found.indices) == Values{2, 1}));
  }
  const br::reference::NearestGrads grads = br::reference::knn_backward(br::ones({1, 2}), x, y, 2, options);
  CHECK((values(grads.dx) == Values{6} && values(grads.dy) == Values{0, -10, 4}));
  CHECK(values(br::knn(x, y, 3, {.metric = br::Metric::cosine}).distances) == Values{0, 0, 2});
  CHECK(values(br::KnnIndex(y).search(x, 2).indices) == Values{0, 2});
  CHECK(values(br::KnnIndex(y, br::Metric::inner_product).search(x, 2).distances) == Values{-24, -16});
}

TEST_CASE("API: top-k [cpu]") {
  const br::Tensor scores = shaped({9, 1, 5, 3}, {1, 1, 4, 1});
  const br::Tensor starts = br::tensor({1}, {1, 1});
  CHECK(values(br::topk_selector(scores, starts, {}, 2)) == Values{2, 3});
  CHECK(values(br::reference::topk_selector(scores, starts, {}, 2)) == Values{2, 3});
  const br::TopKOptions options{.dim = 2, .largest = false, .sorted = true};
  for (const br::TopK& best : {br::topk(scores, 2, options), br::reference::topk(scores, 2, options)}) {
    CHECK((values(best.values) == Values{1, 3} && values(best.indices) == Values{1, 3}));
  }
}

}  // namespace

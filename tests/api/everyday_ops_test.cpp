#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <cmath>
#include <functional>

#include "tests/api/as_a_user.h"

namespace {

br::Tensor one_to_four() { return br::tensor(Values{1, 2, 3, 4}, {2, 2}); }

TEST_CASE("API: everyday elementwise ops [cpu]") {
  const br::Tensor x = br::tensor(Values{64});
  CHECK(values(br::cat({br::rsqrt(x), br::softplus(x), br::gelu_tanh(x), br::swiglu(x, x), br::pow(2, x)})) ==
        Values{0.125, 64, 64, 4096, 0x1p64});
  CHECK(values(br::cat({br::dropout(x, 0), br::dropout(x, 1)})) == Values{64, 0});
  const std::function<br::Tensor(const br::Tensor&)> by_name = br::gelu;
  CHECK(values(by_name(x)) == Values{64});
}

TEST_CASE("API: parts, triangles, sorting and counting [cpu]") {
  const br::Tensor x = one_to_four();
  CHECK(values(br::unbind(x, 1)[1]) == Values{2, 4});
  CHECK(values(br::split(x, 1)[1]) == Values{3, 4});
  CHECK(values(br::split(x, {1, 1}, -1)[0]) == Values{1, 3});
  CHECK(br::split(x, std::vector<std::int64_t>{0, 2}).size() == 2);
  CHECK(values(br::tril(x) - br::triu(x, 1)) == Values{1, -2, 3, 4});
  const br::Sorted sorted = br::sort(x, {.dim = 0, .descending = true});
  CHECK(values(sorted.values) == Values{3, 4, 1, 2});
  CHECK(values(sorted.indices) == Values{1, 1, 0, 0});
  CHECK(values(br::bincount(br::argsort(x), 3)) == Values{2, 2, 0});
  CHECK(values(br::bincount(br::argsort(x), 2, x)) == Values{4, 6});
}

TEST_CASE("API: norms, and reductions over several axes [cpu]") {
  const br::Tensor x = one_to_four();
  const std::vector<int> both{0, 1};
  CHECK(values(br::stack({br::sum(x, both), br::mean(x, both), br::amax(x, both), br::amin(x, both)})) ==
        Values{10, 2.5, 4, 1});
  CHECK(values(br::stack({br::sum(x, {0, 1}), br::mean(x, {0, 1}), br::amax(x, {0, 1}),
                          br::amin(x, {0, 1})})) == Values{10, 2.5, 4, 1});
  CHECK(values(br::logsumexp(x * 1000, both) + br::logsumexp(x * 1000, {0, 1})) == Values{8000});
  CHECK(values(br::amax(x, 0) + br::amin(x, 1)) == Values{4, 7});
  CHECK(values(br::norm(x, 1)) == Values{std::sqrt(5), 5});
  CHECK(values(br::normalize(x, 1).select(0, 1)) == Values{0.6, 0.8});
}

TEST_CASE("API: the reference's everyday ops [cpu]") {
  namespace reference = br::reference;
  const br::Tensor big = br::tensor(Values{64});
  const br::Tensor dy = br::tensor(Values{2});
  CHECK(values(br::cat({reference::rsqrt(big), reference::softplus(big), reference::gelu_tanh(big),
                        reference::pow(2, big), reference::swiglu(big, dy),
                        reference::dropout(big, 0.5, dy)})) == Values{0.125, 64, 64, 0x1p64, 128, 128});
  const reference::SwigluGrads grads = reference::swiglu_backward(dy, big, dy);
  CHECK(values(br::cat({reference::rsqrt_backward(dy, big), reference::softplus_backward(dy, big),
                        reference::gelu_tanh_backward(dy, big), reference::pow_backward(dy, 1, big),
                        grads.dgate, grads.dup})) == Values{-0x1p-9, 2, 2, 0, 4, 128});

  const br::Tensor x = one_to_four();
  CHECK(values(reference::tril(x) - reference::triu(x, 1)) == Values{1, -2, 3, 4});
  CHECK(values(reference::split_backward(reference::split(x, {1, 1}, 1))) == Values{1, 3, 2, 4});
  const br::Tensor order = reference::sort(-x).indices;
  CHECK(values(reference::sort_backward(x, -x)) == Values{2, 1, 4, 3});
  CHECK(values(reference::bincount_backward(reference::bincount(order, 2, x), order)) == Values{4, 6, 4, 6});

  using enum reference::ReduceOp;
  const br::Tensor row = x.select(0, 1) * 1000;
  const auto reduced = [&](reference::ReduceOp op) { return reference::reduce(op, row, {0}); };
  CHECK(values(br::cat({reduced(sum), reduced(mean), reduced(logsumexp), reduced(amax), reduced(amin),
                        reduced(norm)})) == Values{7000, 3500, 4000, 4000, 3000, 5000});
  CHECK(values(reference::reduce_backward(dy, amax, row, {0})) == Values{0, 2});
  CHECK(values(reference::normalize(row, 0)) == Values{0.6, 0.8});
  CHECK(values(reference::normalize_backward(row, row, 0, 8000)) == Values{0.375, 0.5});
}

}  // namespace

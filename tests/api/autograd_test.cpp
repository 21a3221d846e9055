#include <backreel/backreel.h>

#include "tests/api/as_a_user.h"

namespace {

br::Tensor two_leaves() { return br::tensor({1.0F, 2.0F}, {.requires_grad = true}); }

TEST_CASE("API: gradients [cpu]") {
  br::Tensor x = br::ones({2}, {.dtype = br::bf16});
  x.set_requires_grad().set_grad_dtype(br::f32);
  CHECK((x.requires_grad() && x.is_leaf() && !x.detach().requires_grad()));
  const br::Tensor loss = br::sum(x * 2);
  const br::BackwardOptions again{.retain_tape = true};
  loss.backward(again);
  loss.backward(br::ones_like(loss), again);
  loss.backward();
  CHECK(values(x.grad()) == Values{6, 6});
  x.set_grad(br::ones({2}));
  CHECK(values(x.grad()) == Values{1, 1});
  x.clear_grad();
  CHECK(!x.grad().defined());

  const br::NoGrad no_grad;
  CHECK(!br::is_grad_enabled());
}

TEST_CASE("API: custom ops [cpu]") {
  const br::Tensor x = two_leaves();
  const br::Tensor doubled = br::record("doubled", {x}, x * 2, [](const br::Tensor& dy) { return dy * 2; });
  const br::Tensor same =
      br::record("same", {doubled}, doubled, [](const br::Tensor& dy) { return br::Tensors{dy}; });
  const auto backward = [](const br::BackwardContext& context) -> br::Tensors {
    CHECK((context.needs(0) && context.shape(0) == br::Shape{2} && context.grad_dtype(0) == br::f32));
    return {2 * context.grad() * context.saved(0)};
  };
  const br::Recording recording{
      .inputs = {same}, .outputs = {same * same}, .saved = {same}, .backward = backward};
  const br::Tensor loss = br::sum(br::record("squared", recording)[0]);

  std::ostringstream list;
  std::ostringstream graph;
  br::print_tape(list, loss);
  br::write_tape_graphviz(graph, loss);
  CHECK((mentions(list.str(), "squared") && mentions(graph.str(), "digraph")));
  loss.backward();
  CHECK(values(x.grad()) == Values{8, 16});
}

TEST_CASE("API: capture and activation checkpointing [cpu]") {
  const br::Function one = [](const br::Tensors& in) { return in[0] + 1; };
  const br::MultiFunction two = [](const br::Tensors& in) { return br::Tensors{in[0], in[0] + 2}; };
  const br::Tensor x = two_leaves();
  CHECK(values(br::capture(br::Device::cpu(), one)({x.detach()})) == Values{2, 3});
  CHECK(values(br::capture(br::Device::cpu(), two)({x.detach()})[1]) == Values{3, 4});
  CHECK(values(br::checkpoint(one, {x})) == Values{2, 3});
  CHECK(values(br::checkpoint(two, {x})[1]) == Values{3, 4});
}

TEST_CASE("API: checks [cpu]") {
  const br::Tensor x = two_leaves();
  const br::Tolerance loose{.rtol = 0, .atol = 1, .reduce_dim = 2, .equal_nan = true};
  CHECK_NOTHROW(br::assert_close(x, x + 1, loose));
  CHECK_THROWS_AS(br::assert_equal(x, x + 1, true), br::Error);
  CHECK(br::error_ratio(x, x) == 0);
  const auto op = [](const br::Tensors& in) { return br::exp(in[0]); };
  CHECK(br::gradcheck(op, {x}).passed());
  CHECK(br::compare_with_cpu(op, {x}).passed());

  br::CheckReport report;
  report.add("near", x, x + 1, loose);
  report.add({.name = "far", .shape = {2}, .mismatches = 1, .max_abs_error = 3, .error_ratio = 1});
  const br::CheckReport::Row& row = report.rows().at(0);
  CHECK((row.name == "near" && row.shape == x.shape() && row.mismatches == 0));
  CHECK((row.max_abs_error == 1 && row.error_ratio > 0));
  CHECK(mentions(text(report), "FAILED"));
}

}  // namespace

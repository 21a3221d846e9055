// Writes to a saved tensor that the library does not make itself.
#include <backreel/dlpack.h>
#include <backreel/eigen.h>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr const char* kModified = "modified in place afterwards";

// The ways in which a tape comes to depend on the elements of x. Each gives sum(w * x).
using Loss = std::function<Tensor(const Tensor& w, const Tensor& x)>;
std::vector<Loss> losses() {
  return {[](const Tensor& w, const Tensor& x) { return sum(w * x); },
          [](const Tensor& w, const Tensor& x) {
            return sum(
                record("own", {w, x}, w.detach() * x, [x](const Tensor& dy) { return Tensors{dy * x, {}}; }));
          },
          [](const Tensor& w, const Tensor& x) {
            return checkpoint([x](const Tensors& in) { return sum(in[0] * x); }, {w});
          }};
}

CPU_TEST("foreign writes: one through eigen_view is an error, whenever the view was taken") {
  for (const Loss& loss_of : losses()) {
    for (const int64_t side : {3, 300}) {
      const Tensor w = leaf(ones({side, side}));
      Tensor x = ones({side, side});
      Tensor loss = loss_of(w, x);
      eigen_view<float>(x)(side - 1, side - 1) = 2;
      EXPECT_ERROR(loss.backward(), kModified);

      x = ones({side, side});
      auto view = eigen_view<float>(x);
      loss = loss_of(w, x);
      view(1, 2) = -1;
      EXPECT_ERROR(loss.backward(), kModified);

      x = ones({side, side});
      auto outlives_its_view = eigen_view<float>(x).row(1);
      loss = loss_of(w, x.transpose(0, 1));
      outlives_its_view.setZero();
      EXPECT_ERROR(loss.backward(), kModified);
      CHECK_FALSE(w.grad().defined());
    }
  }
}

CPU_TEST("foreign writes: reading between the passes, and writing outside them, are legal") {
  for (const Loss& loss_of : losses()) {
    const Tensor x = ones({40, 50});
    for (int step = 1; step <= 3; ++step) {
      const Tensor w = leaf(ones({40, 50}));
      const Tensor loss = loss_of(w, x);
      auto view = eigen_view<float>(x);
      CHECK(view.sum() == static_cast<float>(2000 * step));
      loss.backward();
      expect_exact(w.grad(), full({40, 50}, step));
      view.array() += 1;
    }
  }
}

CPU_TEST("foreign writes: a change of any one element is seen, in any layout") {
  for_each_seed(100, [&] {
    const Tensor x = any_layout(normal(any_shape(2, 2, 1, 40), device)).to(f64).transpose(0, 1).slice(1, -7);
    const bool is_exposed_first = any_of(std::array{true, false});
    if (is_exposed_first) eigen_view<double>(x);
    const Tensor loss = sum(leaf(ones_like(x)) * x);
    auto view = eigen_view<double>(x);
    loss.backward({.retain_tape = true});
    view(randint(0, x.size(0), {}).item<int>(), randint(0, x.size(1), {}).item<int>()) += 1;
    EXPECT_ERROR(loss.backward(), kModified);
  });
}

CPU_TEST("foreign writes: one by the owner of external memory is an error") {
  for (const Loss& loss_of : losses()) {
    Eigen::MatrixXf matrix = Eigen::MatrixXf::Ones(100, 200);
    Tensor loss = loss_of(leaf(ones({100, 200})), tensor_view(matrix));
    matrix(57, 113) = 2;
    EXPECT_ERROR(loss.backward(), kModified);

    std::vector<float> few(1000, 1);
    loss = loss_of(leaf(ones({1000})), from_blob(few.data(), {1000}));
    few[777] = 2;
    EXPECT_ERROR(loss.backward(), kModified);

    // The next batch may be filled meanwhile, but not this one.
    constexpr int64_t kBatch = 200'000;
    std::vector<float> batches(2 * kBatch, 1);
    const Tensor all = from_blob(batches.data(), {2, kBatch});
    loss = loss_of(leaf(ones({kBatch})), all.select(0, 0));
    std::fill_n(batches.begin() + kBatch, kBatch, 2);
    loss.backward({.retain_tape = true});
    std::fill_n(batches.begin(), kBatch, 2);
    EXPECT_ERROR(loss.backward(), kModified);

    // Only a sample of so large a buffer is hashed, until eigen_view exposes it.
    loss = loss_of(leaf(ones({kBatch})), all.select(0, 1));
    eigen_view<float>(all)(1, 300) = 3;
    EXPECT_ERROR(loss.backward(), kModified);
  }
}

CPU_TEST("foreign writes: one by the receiver of to_dlpack is an error") {
  const Tensor x = ones({5});
  const Tensor loss = sum(leaf(ones({5})) * x);
  DLManagedTensor* lent = to_dlpack(x);
  static_cast<float*>(lent->dl_tensor.data)[4] = 0;
  lent->deleter(lent);
  EXPECT_ERROR(loss.backward(), kModified);
}

}  // namespace
}  // namespace backreel::testing

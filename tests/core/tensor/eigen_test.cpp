#include <backreel/eigen.h>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

Eigen::MatrixXf one_to_six() { return Eigen::MatrixXf{{1, 2, 3}, {4, 5, 6}}; }

CPU_TEST("eigen: a view of a tensor follows its strides, and writes through") {
  const Tensor x = tensor<float>({1, 2, 3, 4, 5, 6}, {2, 3});
  CHECK((eigen_view<float>(x) == one_to_six()));
  CHECK((eigen_view<float>(x.transpose(0, 1)) == one_to_six().transpose()));
  CHECK((eigen_view<float>(x.select(1, 1)) == one_to_six().col(1)));
  CHECK(eigen_view<float>(x.select(0, 1).select(0, 2))(0, 0) == 6);
  CHECK(eigen_view<float>(x.select(0, 1).expand({2, 3}))(1, 0) == 4);
  CHECK(eigen_view<float>(zeros({0, 3})).cols() == 3);
  eigen_view<float>(x.slice(1, 1, 3)).row(0).setZero();
  expect_values(x, {1, 0, 0, 4, 5, 6});
  EXPECT_ERROR(eigen_view<double>(x), "asked for is f64");
  EXPECT_ERROR(eigen_view<float>(x.unsqueeze(0)), "at most 2 axes, but the shape is [1,2,3]");
}

CPU_TEST("eigen: a view keeps a temporary tensor, and assigning to it copies elements") {
  const Tensor x = ones({40, 40});
  const auto doubled = eigen_view<float>(x + x);
  const Tensor next = x * 7;
  CHECK(doubled.sum() == 3200);
  eigen_view<float>(next) = doubled;
  eigen_view<float>(x) = doubled.transpose() * 2;
  expect_same_bits(x - next, full({40, 40}, 2));
}

CPU_TEST("eigen: a view of a matrix or a block follows its strides, and writes through") {
  Eigen::MatrixXf matrix = one_to_six();
  Eigen::Matrix<float, 2, 3, Eigen::RowMajor> row_major = matrix;
  const Tensor expected = tensor<float>({1, 2, 3, 4, 5, 6}, {2, 3});
  expect_same_bits(tensor_view(matrix), expected);
  expect_same_bits(tensor_view(row_major), expected);
  auto transposed = matrix.transpose();
  auto row = matrix.row(1);
  auto column = row_major.col(2);
  auto block = matrix.block(0, 1, 2, 2);
  expect_same_bits(tensor_view(transposed), expected.transpose(0, 1));
  expect_same_bits(tensor_view(row), expected.select(0, 1));
  expect_same_bits(tensor_view(column), expected.select(1, 2));
  expect_same_bits(tensor_view(Eigen::Map<Eigen::VectorXf>(row_major.data(), 6)), expected.reshape({6}));
  tensor_view(block).zero_();
  CHECK(matrix.sum() == 5);
}

DEVICE_TEST("eigen: copies cross devices and dtypes") {
  const Tensor x =
      from_eigen(one_to_six().transpose() * 2, {.dtype = bf16, .device = device, .requires_grad = true});
  CHECK((x.shape() == Shape{3, 2} && x.dtype() == bf16 && x.device() == device && x.requires_grad()));
  expect_values(x, {2, 8, 4, 10, 6, 12});
  CHECK((to_eigen<float>(x) == one_to_six().transpose() * 2));
  expect_same_bits(from_eigen(Eigen::Array3i(1, 2, 3) > 1), tensor({false, true, true}));
  if (device.is_cuda()) EXPECT_ERROR(eigen_view<float>(x), "on a GPU. Copy it with to_eigen");
}

template <class Values>
constexpr bool kHasView = requires { tensor_view(std::declval<Values>()); };

CPU_TEST("eigen: a view of a temporary, or of a part of one, does not compile") {
  CHECK(kHasView<Eigen::MatrixXf&>);
  CHECK_FALSE(kHasView<Eigen::MatrixXf>);
  CHECK_FALSE(kHasView<decltype(one_to_six().transpose())>);
  CHECK_FALSE(kHasView<decltype(one_to_six().block(0, 0, 1, 2))>);
  CHECK_FALSE(kHasView<decltype(one_to_six().row(0))>);
  CHECK_FALSE(kHasView<decltype(one_to_six().diagonal())>);
  CHECK_FALSE(kHasView<decltype(one_to_six().array())>);
  CHECK_FALSE(kHasView<decltype(one_to_six().reshaped(3, 2))>);
  CHECK_FALSE(kHasView<Eigen::Ref<Eigen::MatrixXf>>);
  CHECK_FALSE(kHasView<EigenView<float>>);
}

DEVICE_TEST("eigen: copies refuse a value outside an integer type's range") {
  const Tensor x = tensor<double>({1.9, -2, 3, 3e9}, {2, 2}, {.device = device});
  EXPECT_ERROR(to_eigen<int>(x), "3000000000 is outside");
  CHECK((to_eigen<int64_t>(x.transpose(0, 1)) == Eigen::Matrix<int64_t, 2, 2>{{1, 3}, {-2, 3'000'000'000}}));
  CHECK(to_eigen<uint32_t>(x.select(0, 1))(1, 0) == 3'000'000'000U);
  EXPECT_ERROR(from_eigen(Eigen::Vector<uint64_t, 2>(1, UINT64_MAX)), "i64 cannot hold 18446744073709551615");
}

}  // namespace
}  // namespace backreel::testing

#include <backreel/eigen.h>

#include "testing.h"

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
  expect_same_bits(tensor_view(matrix.transpose()), expected.transpose(0, 1));
  expect_same_bits(tensor_view(matrix.row(1)), expected.select(0, 1));
  expect_same_bits(tensor_view(row_major.col(2)), expected.select(1, 2));
  tensor_view(matrix.block(0, 1, 2, 2)).zero_();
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

}  // namespace
}  // namespace backreel::testing

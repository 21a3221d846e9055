#pragma once

// CPU tensors to and from your own copy of Eigen, 3.4 or later. A 1-D tensor is a column, and a type that is
// a vector at compile time gives a 1-D tensor. None of this is recorded on the tape.
#include <backreel/blob.h>
#include <backreel/creation.h>
#include <backreel/error.h>

#include <Eigen/Core>

#include <sstream>
#include <type_traits>
#include <utility>
#include <vector>

namespace backreel {

namespace detail {

template <class T>
using StridedMap = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>,
                              Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

inline void require_matrix(const char* op, const Tensor& tensor) {
  if (tensor.dim() <= 2) return;
  std::ostringstream cause;
  cause << op << ": a matrix has at most 2 axes, but the shape is " << tensor.shape()
        << ". Use reshape or select";
  throw Error(cause.str());
}

template <class Derived>
Shape shape_of(const Eigen::DenseBase<Derived>& values) {
  return Derived::IsVectorAtCompileTime ? Shape{values.size()} : Shape{values.rows(), values.cols()};
}

}  // namespace detail

/// An Eigen::Map that keeps its tensor's elements alive. Assigning to it writes them.
template <class T>
class EigenView : public detail::StridedMap<T> {
 public:
  EigenView(const EigenView&) = default;
  EigenView& operator=(const EigenView& values) {  // NOLINT(modernize-use-equals-default): the tensor stays.
    detail::StridedMap<T>::operator=(values);
    return *this;
  }
  using detail::StridedMap<T>::operator=;

 private:
  template <class Element>
  friend EigenView<Element> eigen_view(const Tensor& tensor);

  EigenView(const detail::StridedMap<T>& map, Tensor tensor)
      : detail::StridedMap<T>(map), tensor_(std::move(tensor)) {}

  Tensor tensor_;
};

/// Shares the elements of a CPU tensor. T must match the dtype.
template <class T>
EigenView<T> eigen_view(const Tensor& tensor) {
  detail::require_matrix("eigen_view", tensor);
  if (!tensor.device().is_cpu()) throw Error("eigen_view: the tensor is on a GPU. Copy it with to_eigen");
  const auto size = [&](int axis) { return axis < tensor.dim() ? tensor.shape()[axis] : 1; };
  const auto stride = [&](int axis) { return axis < tensor.dim() ? tensor.strides()[axis] : 1; };
  return {{tensor.data<T>(), size(0), size(1), {stride(0), stride(1)}}, tensor.detach()};
}

/// A copy, converted to T, from any device.
template <class T>
Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic> to_eigen(const Tensor& tensor) {
  detail::require_matrix("to_eigen", tensor);
  return eigen_view<T>(tensor.detach().to(Device::cpu()).to(dtype_of<T>()));
}

/// Shares the elements of a matrix, an array or a block of one. They must outlive the result and its views.
template <class Values>
Tensor tensor_view(Values&& values) {
  using Plain = std::remove_cvref_t<Values>;
  static_assert(
      std::is_lvalue_reference_v<Values> || !std::is_base_of_v<Eigen::PlainObjectBase<Plain>, Plain>,
      "a temporary matrix is gone before its view; copy it with from_eigen");
  const Shape strides = Plain::IsVectorAtCompileTime ? Shape{values.innerStride()}
                                                     : Shape{values.rowStride(), values.colStride()};
  return from_blob(values.data(), detail::shape_of(values), {.strides = strides});
}

/// A copy of any dense expression. The default dtype is that of its elements.
template <class Derived>
Tensor from_eigen(const Eigen::DenseBase<Derived>& values, const Options& options = {}) {
  std::vector<detail::Carrier<typename Derived::Scalar>> in_row_order;
  in_row_order.reserve(values.size());
  const auto& evaluated = values.derived().eval();
  for (Eigen::Index row = 0; row < values.rows(); ++row) {
    for (Eigen::Index column = 0; column < values.cols(); ++column) {
      in_row_order.push_back(evaluated(row, column));
    }
  }
  return tensor(in_row_order, detail::shape_of(values), options);
}

}  // namespace backreel

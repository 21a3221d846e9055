#pragma once

/// @file
/// CPU tensors to and from your own copy of Eigen, 3.4 or later. A 1-D tensor is a column, and a type that is
/// a vector at compile time gives a 1-D tensor. None of this is recorded on the tape.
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

inline Eigen::Index size_or_one(const Tensor& tensor, int axis) {
  return axis < tensor.dim() ? tensor.shape()[axis] : 1;
}

template <class T>
StridedMap<T> map_over(const Tensor& tensor) {
  const auto stride = [&](int axis) { return axis < tensor.dim() ? tensor.strides()[axis] : 1; };
  return {tensor.data<T>(), size_or_one(tensor, 0), size_or_one(tensor, 1), {stride(0), stride(1)}};
}

template <class Values>
inline constexpr bool kIsMap = false;
template <class Plain, int Alignment, class Strides>
inline constexpr bool kIsMap<Eigen::Map<Plain, Alignment, Strides>> = true;

// A temporary that may own its elements, or refer to another that does.
template <class Values>
concept MayDangle = !std::is_lvalue_reference_v<Values> && !kIsMap<std::remove_cv_t<Values>>;

template <class Derived>
Shape shape_of(const Eigen::DenseBase<Derived>& values) {
  return Derived::IsVectorAtCompileTime ? Shape{values.size()} : Shape{values.rows(), values.cols()};
}

}  // namespace detail

/// An Eigen::Map that keeps its tensor's elements alive.
template <class T>
class EigenView : public detail::StridedMap<T> {
 public:
  EigenView(const EigenView&) = default;
  /// Writes to the tensor's elements, as every assignment to the view does.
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

/// Shares the elements of a CPU tensor. T must match the dtype. If you change one that an op has saved,
/// backward throws.
template <class T>
EigenView<T> eigen_view(const Tensor& tensor) {
  detail::require_matrix("eigen_view", tensor);
  if (!tensor.device().is_cpu()) throw Error("eigen_view: the tensor is on a GPU. Copy it with to_eigen");
  const detail::StridedMap<T> map = detail::map_over<T>(tensor);
  detail::expose(tensor);
  return {map, tensor.detach()};
}

/// A copy, converted to T as by to_vector, from any device.
template <class T>
Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic> to_eigen(const Tensor& tensor) {
  detail::require_matrix("to_eigen", tensor);
  if constexpr (detail::Integer<T>) {
    std::vector<T> values = tensor.to_vector<T>();
    const Eigen::Index columns = detail::size_or_one(tensor, 1);
    return detail::StridedMap<T>(values.data(), detail::size_or_one(tensor, 0), columns, {columns, 1});
  } else {
    return detail::map_over<T>(tensor.detach().to(Device::cpu()).to(dtype_of<T>()));
  }
}

/// @cond MERGES_WITH_THE_NEXT_OVERLOAD
// An unnamed block or transpose is refused too: its type does not tell whether its matrix is a temporary.
template <detail::MayDangle Values>
Tensor tensor_view(Values&& values) = delete;  // Slice tensor_view(matrix), or copy with from_eigen.
/// @endcond

/// Shares the elements of a named matrix, array or block, or of a Map. They must outlive the result and its
/// views, so a temporary does not compile.
template <class Values>
Tensor tensor_view(Values&& values) {
  using Plain = std::remove_cvref_t<Values>;
  const Shape strides = Plain::IsVectorAtCompileTime ? Shape{values.innerStride()}
                                                     : Shape{values.rowStride(), values.colStride()};
  Tensor view = from_blob(values.data(), detail::shape_of(values), {.strides = strides});
  detail::expose(view);
  return view;
}

/// A copy of any dense expression. The default dtype is that of its elements.
template <class Derived>
Tensor from_eigen(const Eigen::DenseBase<Derived>& values, const Options& options = {}) {
  std::vector<typename Derived::Scalar> in_row_order;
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

#pragma once

#include <backreel/creation.h>

#include <Eigen/Core>

#include <vector>

#include "core/tensor/checks.h"

// How the reference reads and writes tensors.
namespace backreel::reference {

using detail::about;
using detail::Checks;

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// A dense, untracked CPU f64 tensor, seen as the matrix whose columns are its last axis.
class HostMatrix {
 public:
  explicit HostMatrix(const Tensor& source)
      : tensor_(source.detach().to(Device::cpu()).to(f64).contiguous()) {}

  static HostMatrix zeros(const Shape& shape) { return HostMatrix(backreel::zeros(shape, {.dtype = f64})); }

  const Tensor& tensor() const { return tensor_; }

  Eigen::Map<Matrix> matrix() const {
    int64_t rows = 1;
    for (int axis = 0; axis + 1 < tensor_.dim(); ++axis) rows *= tensor_.size(axis);
    // Eigen adds offsets to the pointer of an empty matrix too, so it must not be null.
    static double nothing = 0;
    return {tensor_.numel() > 0 ? tensor_.data<double>() : &nothing, rows, tensor_.size(-1)};
  }

 private:
  Tensor tensor_;
};

inline std::vector<int64_t> integers(const Checks& check, std::string_view role, const Tensor& values,
                                     const Shape& shape) {
  check.that(values.defined() && detail::is_integer(values.dtype()) && values.shape() == shape, role,
             " must be integers of shape ", shape, ", but is ", about(values));
  return values.to_vector<int64_t>();
}

// The same, where an undefined tensor stands for `absent` everywhere.
inline std::vector<int64_t> integers_or(const Checks& check, std::string_view role, const Tensor& values,
                                        const Shape& shape, int64_t absent) {
  return integers(check, role, values.defined() ? values : tensor({absent}, Shape{}).expand(shape), shape);
}

}  // namespace backreel::reference

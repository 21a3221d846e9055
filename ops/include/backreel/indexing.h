#pragma once

#include <backreel/tensor.h>

#include <cstdint>
#include <initializer_list>
#include <vector>

/// @file
/// Joining, splitting and indexing. Indices are i32 or i64, not negative, and on the CPU or on the data's
/// device. Gradients of repeated indices are added in a fixed order.
namespace backreel {

/// Joins tensors along an existing axis.
Tensor cat(const Tensors& tensors, int dim = 0);
/// Joins tensors of one shape along a new axis.
Tensor stack(const Tensors& tensors, int dim = 0);

/// Views of consecutive parts of `dim`, each `size` long. The last may be shorter.
Tensors split(const Tensor& x, std::int64_t size, int dim = 0);
/// @{ The same with a length for each part. They must add up to the axis's.
Tensors split(const Tensor& x, const std::vector<std::int64_t>& sizes, int dim = 0);
Tensors split(const Tensor& x, std::initializer_list<std::int64_t> sizes, int dim = 0);
/// @}
/// A view of each slice along `dim`, without that axis: the inverse of stack().
Tensors unbind(const Tensor& x, int dim = 0);

/// The slices of `x` along `dim` that the 1-D index names.
Tensor index_select(const Tensor& x, int dim, const Tensor& index);
/// A copy of `x` with slice i of `source` added to its slice index[i]. Integers wrap around.
Tensor index_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
/// Picks elements along `dim`: for dim 1, `out[i][j] = x[i][index[i][j]]`. The result has the index's shape.
Tensor gather(const Tensor& x, int dim, const Tensor& index);
/// The rows of `table` [entries, width] for ids of any shape, as [ids..., width].
Tensor embedding(const Tensor& ids, const Tensor& table);

/// How often each of 0 to `length` - 1 occurs among the integers `x`, of any shape, as i64 [length]. Any
/// other value is an error. Given `weights` of x's shape, it adds those instead, with the dtypes of sum().
Tensor bincount(const Tensor& x, std::int64_t length, const Tensor& weights = {});

/// @{ The lower or upper triangle of each matrix of x [..., rows, columns], with zeros elsewhere. It reaches
/// to the elements whose column minus row is `diagonal`, and includes them.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);
/// @}

}  // namespace backreel

#pragma once

#include <backreel/gmm.h>
#include <backreel/knn.h>
#include <backreel/nearest.h>
#include <backreel/reference/attention.h>
#include <backreel/reference/basic.h>
#include <backreel/reference/indexer.h>
#include <backreel/reference/layers.h>
#include <backreel/reference/linear.h>
#include <backreel/reference/moe.h>
#include <backreel/reference/router.h>
#include <backreel/reference/rwkv.h>
#include <backreel/tensor.h>
#include <backreel/token_shift.h>
#include <backreel/topk.h>

#include <cstdint>

/// Plain Eigen versions of the ops, with gradients derived by hand, to check others against.
/// They take any device and dtype, return CPU f64 or indices, record nothing, and share no code with the
/// kernels. Link the CMake target `backreel::reference`.
namespace backreel::reference {

/// As backreel::gmm.
Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options = {});

/// What gmm_backward() returns.
struct GmmGrads {
  /// @{ The gradients of a (dgrad) and b (wgrad).
  Tensor da, db;
  /// @}
};
/// The backward of gmm(), where `dy` is the gradient of its result.
GmmGrads gmm_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                      const GmmOptions& options = {});

/// As backreel::token_shift_cached.
Shifted token_shift(const Tensor& x, const ShiftOptions& options = {});

/// What token_shift_backward() returns.
struct ShiftGrads {
  /// @{ The gradients of x and of the cache that was passed in. `dcache` is [sequences, D].
  Tensor dx, dcache;
  /// @}
};
/// The backward of token_shift(). `dcache_out` is the returned cache's gradient; undefined stands for zeros.
ShiftGrads token_shift_backward(const Tensor& dy, const Tensor& dcache_out = {},
                                const Tensor& cu_seqlens = {});

/// As backreel::nearest.
Tensor nearest(const Tensor& x, const Tensor& y, const Tensor& batch_x = {}, const Tensor& batch_y = {});

/// As backreel::nearest_with_distances.
Nearest nearest_with_distances(const Tensor& x, const Tensor& y, const Tensor& batch_x = {},
                               const Tensor& batch_y = {});

/// What nearest_backward() and knn_backward() return.
struct NearestGrads {
  /// @{ The gradients of x and y.
  Tensor dx, dy;
  /// @}
};
/// The backward of nearest_with_distances(), where `ddistances` is the gradient of the squared distances.
NearestGrads nearest_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y,
                              const Tensor& batch_x = {}, const Tensor& batch_y = {});

/// As backreel::knn. It ignores `direct`.
Knn knn(const Tensor& x, const Tensor& y, std::int64_t k, const KnnOptions& options = {});

/// The backward of knn(), where `ddistances` [N, k] is the gradient of the distances.
NearestGrads knn_backward(const Tensor& ddistances, const Tensor& x, const Tensor& y, std::int64_t k,
                          const KnnOptions& options = {});

/// As backreel::topk_selector.
Tensor topk_selector(const Tensor& scores, const Tensor& starts, const Tensor& ends, std::int64_t k);

/// As backreel::topk.
TopK topk(const Tensor& x, std::int64_t k, const TopKOptions& options = {});

}  // namespace backreel::reference

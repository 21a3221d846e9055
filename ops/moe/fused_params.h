#pragma once

#include <array>

#include "ops/gemm/gmm_params.h"
#include "ops/moe/activation_params.h"

// The GEMMs of moe that gather their rows as they load them. They exist only where GmmTraits::can_gather.
namespace backreel::detail {

// One row for each slot that is not empty, in the experts' order.
struct GatheredRows {
  const void* tokens;  // [T, width], dense and aligned.
  int64_t width;
  const RowSource* sources;
};

// The first GEMM, with `epilogue` on its result. That writes the pre-activation too, unless `pre` is null.
struct FusedActivateParams {
  Groups groups;
  GatheredRows x;
  Matrices gate_up;  // As [E, D, 2N].
  ActivateParams epilogue;

  void run(Gpu) const;
};

// The dgrad of the second GEMM, whose result is the epilogue's `products`.
struct FusedActivateBackwardParams {
  Groups groups;
  GatheredRows dy;
  Matrices down;  // [E, D, N].
  ActivateBackwardParams epilogue;

  void run(Gpu) const;
};

// For each expert, the transpose of its rows of `hidden` times its gathered rows.
struct GatheredWgrad {
  const void* hidden = nullptr;  // [rows, features], dense and aligned.
  int64_t features = 0;          // 0 if this gradient is not wanted.
  GatheredRows gathered{};
  void* out = nullptr;  // [E, features, D], or else [E, D, features].
  bool out_is_transposed = false;
  DType out_dtype = f32;
};

// Both matrices' gradients, in one launch.
struct FusedWgradsParams {
  DType dtype;
  Groups groups;
  std::array<GatheredWgrad, 2> wgrads;

  // For the width and the sources, which they share.
  const GatheredWgrad& either() const { return wgrads[wgrads[0].features > 0 ? 0 : 1]; }

  void run(Gpu) const;
};

}  // namespace backreel::detail

#pragma once

#include <cmath>

#include "core/kernels/convert.h"
#include "ops/optim/tensor_list.h"

// Clipping by the global norm, in place and with one launch for each pass over all the gradients.
namespace backreel::detail {

struct ListedGradient {
  DType dtype;
  int64_t elements;
  int64_t first_chunk;
  void* data;

  // Calls body<T>(). Unlike visit_float, a kernel can call it.
  template <class Body>
  BACKREEL_HOST_DEVICE void visit(const Body& body) const {
    if (dtype == f32) return body.template operator()<float>();
    if (dtype == f64) return body.template operator()<double>();
    dtype == bf16 ? body.template operator()<BFloat16>() : body.template operator()<Half>();
  }
};

// Clipping is wanted most when gradients are large, so their squares are summed in f64. Those of f64 can
// overflow even that, so they are also summed at a smaller scale.
struct SumOfSquares {
  static constexpr double kScale = 0x1p-600;

  double plain, scaled;

  // `sum(scale)` adds up the squares of some elements times that scale.
  template <class Sum>
  static BACKREEL_HOST_DEVICE SumOfSquares from(const Sum& sum) {
    const double plain = sum(1.0);
    return {plain, std::isinf(plain) ? sum(kScale) : plain * kScale * kScale};
  }

  BACKREEL_HOST_DEVICE double norm() const {
    return std::isinf(plain) ? std::sqrt(scaled) / kScale : std::sqrt(plain);
  }
};

struct SumSquaresParams : TensorList<const ListedGradient> {
  SumOfSquares* by_chunk;

  void run(Cpu) const;
  void run(Gpu) const;
};

struct Clipping {
  const SumOfSquares* total;
  double max_norm;
  double* norm;  // An output.

  // No factor repairs a gradient that is not finite. It is left for the optimizer to refuse.
  BACKREEL_HOST_DEVICE double factor() const {
    const double found = total->norm();
    return found > max_norm && !std::isinf(found) ? max_norm / found : 1;
  }
};

struct ClipParams : TensorList<const ListedGradient> {
  Clipping clipping;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

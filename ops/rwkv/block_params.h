#pragma once

#include <algorithm>
#include <cmath>

#include "core/kernels/convert.h"
#include "ops/common/chain_rule.h"
#include "ops/common/elementary.h"
#include "ops/common/row_params.h"
#include "ops/common/standardizer.h"

// RowParams functors for rwkv7_inputs and rwkv7_output. A row is one head of one token.
namespace backreel::detail {

// For a result of type T. The exact forms would leave a GPU short of instruction slots, and 16 bits hide the
// error of its approximate ones.
template <class T>
BACKREEL_HOST_DEVICE Wide<T> sigmoid_for(Wide<T> x) {
#ifdef __CUDA_ARCH__
  if constexpr (NarrowFloat<T>) return __fdividef(1, 1 + __expf(-x));
#endif
  return elementary::logistic(x);
}

template <class T>
BACKREEL_HOST_DEVICE Wide<T> sigmoid_slope_for(Wide<T> x) {
#ifdef __CUDA_ARCH__
  if constexpr (NarrowFloat<T>) {
    const float small = __expf(-fabsf(x));
    return __fdividef(small, (1 + small) * (1 + small));
  }
#endif
  return elementary::logistic_slope(x);
}

struct HeadRows {
  DType dtype, weight_dtype;
  int64_t weight_rows;  // The number of heads.
};

// As Rwkv7Projections. In the first layer the last two are null, and v is not touched.
struct ProjectionPointers {
  void *w, *k, *v, *rate, *v_first, *v_share;
};

// As Rwkv7Inputs.
struct InputPointers {
  void *w, *k, *v, *a, *b;
};

struct BlockInputsOperands : HeadRows {
  static constexpr double kMinLogDecay = -0.6065306597126334;  // -exp(-0.5)
  static constexpr double kMinNorm = 1e-12;

  ProjectionPointers in;
  const void *k_k, *k_a;

  // Squares are taken in f64, where no f32 or bf16 value overflows.
  template <class Group, class Key>
  static BACKREEL_HOST_DEVICE double norm_of(const Group& group, const Key& key) {
    return std::sqrt(group.sum([&](auto i) { return double{key(i)} * double{key(i)}; }));
  }
};

struct BlockInputs : BlockInputsOperands {
  static constexpr int kSumSets = 0;

  InputPointers out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    using Real = Wide<T>;
    const auto w = group.load(in.w, row);
    const auto k = group.load(in.k, row);
    const auto rate = group.load(in.rate, row);
    if (in.v_first != nullptr) {
      const auto v = group.load(in.v, row);
      const auto first = group.load(in.v_first, row);
      const auto share = group.load(in.v_share, row);
      group.store(out.v, row, [&](auto i) { return v[i] + ((first[i] - v[i]) * sigmoid_for<T>(share[i])); });
    }
    const auto removal = load_weight<T, Weight>(group, k_k, row % weight_rows);
    const auto replacement = load_weight<T, Weight>(group, k_a, row % weight_rows);
    group.store(out.w, row, [&](auto i) { return static_cast<Real>(kMinLogDecay) * sigmoid_for<T>(w[i]); });

    const auto key = [&](auto i) { return k[i] * removal[i]; };
    const auto scale = static_cast<Real>(1 / std::max(norm_of(group, key), +kMinNorm));
    group.store(out.a, row, [&](auto i) { return -key(i) * scale; });
    group.store(out.b, row, [&](auto i) { return key(i) * scale * sigmoid_for<T>(rate[i]); });
    group.store(out.k, row,
                [&](auto i) { return k[i] * (1 + ((sigmoid_for<T>(rate[i]) - 1) * replacement[i])); });
  }
};

struct BlockInputsGradient : BlockInputsOperands {
  static constexpr int kSumSets = 2;  // The gradients of k_k and k_a.

  InputPointers incoming;
  ProjectionPointers grads;
  ColumnSums column_sums;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t row) const {
    const auto w = group.load(in.w, row);
    const auto dw = group.load(incoming.w, row);
    if (in.v_first != nullptr) through_value<T>(group, row);
    group.store(grads.w, row, [&](auto i) {
      return unless_zero(dw[i], dw[i] * static_cast<Wide<T>>(kMinLogDecay) * sigmoid_slope_for<T>(w[i]));
    });
    through_keys<T, Weight>(group, row);
  }

  template <class T, class Group>
  BACKREEL_HOST_DEVICE void through_value(const Group& group, int64_t row) const {
    const auto v = group.load(in.v, row);
    const auto first = group.load(in.v_first, row);
    const auto share = group.load(in.v_share, row);
    const auto dv = group.load(incoming.v, row);
    group.store(grads.v, row, [&](auto i) { return unless_zero(dv[i], dv[i] * sigmoid_for<T>(-share[i])); });
    group.store(grads.v_first, row,
                [&](auto i) { return unless_zero(dv[i], dv[i] * sigmoid_for<T>(share[i])); });
    group.store(grads.v_share, row, [&](auto i) {
      return unless_zero(dv[i], dv[i] * (first[i] - v[i]) * sigmoid_slope_for<T>(share[i]));
    });
  }

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void through_keys(Group& group, int64_t row) const {
    using Real = Wide<T>;
    const auto k = group.load(in.k, row);
    const auto logits = group.load(in.rate, row);
    const auto dk = group.load(incoming.k, row);
    const auto da = group.load(incoming.a, row);
    const auto db = group.load(incoming.b, row);
    const auto removal = load_weight<T, Weight>(group, k_k, row % weight_rows);
    const auto replacement = load_weight<T, Weight>(group, k_a, row % weight_rows);

    const auto key = [&](auto i) { return k[i] * removal[i]; };
    const double norm = norm_of(group, key);
    const auto scale = static_cast<Real>(1 / std::max(norm, +kMinNorm));
    const auto kappa = [&](auto i) { return key(i) * scale; };
    const auto rate = [&](auto i) { return sigmoid_for<T>(logits[i]); };
    const auto d_kappa = [&](auto i) { return (db[i] * rate(i)) - da[i]; };
    const double dot = group.sum([&](auto i) { return d_kappa(i) * kappa(i); });
    const auto along = static_cast<Real>(norm < kMinNorm ? 0 : dot);
    const auto d_key = [&](auto i) { return (d_kappa(i) - (along * kappa(i))) * scale; };

    group.add_to_columns([&](auto i) { return d_key(i) * k[i]; }, 0);
    group.add_to_columns([&](auto i) { return dk[i] * k[i] * (rate(i) - 1); }, 1);
    group.store(grads.k, row, [&](auto i) {
      return (d_key(i) * removal[i]) + (dk[i] * (1 + ((rate(i) - 1) * replacement[i])));
    });
    group.store(grads.rate, row, [&](auto i) {
      return ((db[i] * kappa(i)) + (dk[i] * k[i] * replacement[i])) * sigmoid_slope_for<T>(logits[i]);
    });
  }
};

struct OutputPointers {
  void *y, *r, *k, *v, *gate;
};

struct BlockOutputOperands : HeadRows {
  OutputPointers in;
  const void *gain, *bias, *r_k;
  double eps;
};

// One head's operands, and the forward pass up to the gate.
template <class Real, class Row, class WeightRow>
struct OutputHead {
  Row y, r, k, v, gate;
  WeightRow gain, bias, r_k;
  Standardizer<Real> standardized;
  Real bonus;

  template <class Coord>
  BACKREEL_HOST_DEVICE Real ungated(Coord i) const {
    return (standardized(y[i]) * gain[i]) + bias[i] + (bonus * v[i]);
  }
};

template <class T, class Weight, class Group>
BACKREEL_HOST_DEVICE auto load_head(const BlockOutputOperands& operands, const Group& group, int64_t row) {
  const auto weight = [&](const void* weights) {
    return load_weight<T, Weight>(group, weights, row % operands.weight_rows);
  };
  const auto y = group.load(operands.in.y, row);
  const auto r = group.load(operands.in.r, row);
  const auto k = group.load(operands.in.k, row);
  const auto r_k = weight(operands.r_k);
  return OutputHead<Wide<T>, decltype(y), decltype(r_k)>{
      y,
      r,
      k,
      group.load(operands.in.v, row),
      group.load(operands.in.gate, row),
      weight(operands.gain),
      weight(operands.bias),
      r_k,
      {group, y, operands.eps},
      static_cast<Wide<T>>(group.sum([&](auto i) { return r[i] * k[i] * r_k[i]; }))};
}

struct BlockOutput : BlockOutputOperands {
  static constexpr int kSumSets = 0;

  void* out;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(const Group& group, int64_t row) const {
    const auto head = load_head<T, Weight>(*this, group, row);
    group.store(out, row, [&](auto i) { return head.ungated(i) * head.gate[i]; });
  }
};

struct BlockOutputGradient : BlockOutputOperands {
  static constexpr int kSumSets = 3;  // The gradients of gain, bias and r_k.

  const void* grad_output;
  OutputPointers grads;
  ColumnSums column_sums;

  template <class T, class Weight, class Group>
  BACKREEL_HOST_DEVICE void on_row(Group& group, int64_t row) const {
    const auto d_out = group.load(grad_output, row);
    const auto head = load_head<T, Weight>(*this, group, row);
    const auto d_ungated = [&](auto i) { return d_out[i] * head.gate[i]; };
    group.store(grads.gate, row, [&](auto i) { return d_out[i] * head.ungated(i); });

    const auto d_bonus = static_cast<Wide<T>>(group.sum([&](auto i) { return d_ungated(i) * head.v[i]; }));
    group.store(grads.v, row, [&](auto i) { return d_ungated(i) * head.bonus; });
    group.store(grads.r, row, [&](auto i) { return d_bonus * head.k[i] * head.r_k[i]; });
    group.store(grads.k, row, [&](auto i) { return d_bonus * head.r[i] * head.r_k[i]; });
    group.add_to_columns([&](auto i) { return d_bonus * head.r[i] * head.k[i]; }, 2);

    group.add_to_columns([&](auto i) { return d_ungated(i) * head.standardized(head.y[i]); }, 0);
    group.add_to_columns(d_ungated, 1);
    group.store(grads.y, row, head.standardized.gradient(group, head.y, [&](auto i) {
      return d_ungated(i) * head.gain[i];
    }));
  }
};

}  // namespace backreel::detail

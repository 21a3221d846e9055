#include <backreel/reference/attention.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "ops/reference/boundaries.h"
#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

using Row = Eigen::RowVectorXd;

// One head of one token, and the run of keys that it sees. Rows are those of HostMatrix.
struct Query {
  int64_t row, first_key_row, keys, groups;

  auto rows_seen(const HostMatrix& x) const {
    const int64_t width = x.matrix().cols();
    return Eigen::Map<Matrix, 0, Eigen::OuterStride<>>(x.matrix().data() + (first_key_row * width), keys,
                                                       width, Eigen::OuterStride<>(groups * width));
  }
};

void check_shapes(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& v) {
  check.rank("q", q, 4, "[B, T, H, D]");
  check.rank("k", k, 4, "[B, S, G, D]");
  check.rank("v", v, 4, "[B, S, G, Dv]");
  check.that(k.shape() == Shape{q.size(0), v.size(1), v.size(2), q.size(3)} && v.size(0) == q.size(0) &&
                 (q.size(2) == 0 || (k.size(2) > 0 && q.size(2) % k.size(2) == 0)),
             "q, k and v must be [B, T, H, D], [B, S, G, D] and [B, S, G, Dv], where G divides H, but are ",
             about(q), ", ", about(k), " and ", about(v));
}

// Leaves out the queries that see no key.
void for_each_query(const Checks& check, const Tensor& q, const Tensor& k, const AttentionOptions& options,
                    const std::function<void(const Query&)>& visit) {
  const bool is_packed = options.cu_seqlens.defined();
  check.that(options.window == 0 || (options.window > 0 && options.causal),
             "window must be 0, or positive with causal, but is ", options.window);
  check.that(!is_packed || (q.size(1) == k.size(1) && !options.kv_lengths.defined()),
             "cu_seqlens needs S to equal T, and no kv_lengths");
  const std::vector<int64_t> query_starts = boundaries_of(check, q, options.cu_seqlens);
  const std::vector<int64_t> key_starts = boundaries_of(check, k, options.cu_seqlens);
  const std::vector<int64_t> lengths =
      integers_or(check, "kv_lengths", options.kv_lengths, {q.size(0)}, k.size(1));
  check.that(std::ranges::all_of(lengths, [&](int64_t length) { return length >= 0 && length <= k.size(1); }),
             "kv_lengths must be from 0 to ", k.size(1), ", but is ", options.kv_lengths);

  const int64_t heads = q.size(2);
  const int64_t groups = k.size(2);
  for (size_t sequence = 0; sequence + 1 < query_starts.size(); ++sequence) {
    const int64_t keys_end = is_packed ? key_starts[sequence + 1] : key_starts[sequence] + lengths[sequence];
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t token = query_starts[sequence]; token < query_starts[sequence + 1]; ++token) {
        const int64_t later_tokens = query_starts[sequence + 1] - 1 - token;
        const int64_t end = options.causal ? keys_end - later_tokens : keys_end;
        const int64_t earlier = end - key_starts[sequence];
        const int64_t keys = options.window > 0 ? std::min(earlier, options.window) : earlier;
        if (keys <= 0) continue;
        visit({.row = (token * heads) + head,
               .first_key_row = ((end - keys) * groups) + (head * groups / heads),
               .keys = keys,
               .groups = groups});
      }
    }
  }
}

double scale_of(const Tensor& q, const AttentionOptions& options) {
  return options.scale.value_or(q.size(3) > 0 ? 1 / std::sqrt(q.size(3)) : 1);
}

// The scale comes after the subtraction, where its rounding is small however large the scores are.
Row probabilities(const Query& query, const HostMatrix& q, const HostMatrix& k, double scale) {
  const Row dots = q.matrix().row(query.row) * query.rows_seen(k).transpose();
  const double best = scale < 0 ? dots.minCoeff() : dots.maxCoeff();
  if ((std::copysign(1, scale) * dots.array() == -std::numeric_limits<double>::infinity()).all()) {
    return Row::Zero(query.keys);
  }
  const Row weights = dots.unaryExpr([&](double dot) { return std::exp(scale * (dot - best)); });
  return weights / weights.sum();
}

Shape result_shape(const Tensor& q, const Tensor& v) { return {q.size(0), q.size(1), q.size(2), v.size(3)}; }

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  constexpr Checks check("reference::attention");
  check_shapes(check, q, k, v);
  const double scale = scale_of(q, options);
  const HostMatrix queries(q);
  const HostMatrix keys(k);
  const HostMatrix values(v);
  const HostMatrix out = HostMatrix::zeros(result_shape(q, v));
  for_each_query(check, q, k, options, [&](const Query& query) {
    out.matrix().row(query.row) = probabilities(query, queries, keys, scale) * query.rows_seen(values);
  });
  return out.tensor();
}

// With p = softmax(s) and y = p v for a query: dv = p^T dy, dp = dy v^T, and ds = p * (dp - p . dp).
AttentionGrads attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const AttentionOptions& options) {
  constexpr Checks check("reference::attention_backward");
  check_shapes(check, q, k, v);
  check.that(dy.defined() && dy.shape() == result_shape(q, v), "dy must be ", result_shape(q, v), ", but is ",
             about(dy));
  const double scale = scale_of(q, options);
  const HostMatrix queries(q);
  const HostMatrix keys(k);
  const HostMatrix values(v);
  const HostMatrix grads(dy);
  const HostMatrix dq = HostMatrix::zeros(q.shape());
  const HostMatrix dk = HostMatrix::zeros(k.shape());
  const HostMatrix dv = HostMatrix::zeros(v.shape());
  for_each_query(check, q, k, options, [&](const Query& query) {
    const Row p = probabilities(query, queries, keys, scale);
    const Row dp = grads.matrix().row(query.row) * query.rows_seen(values).transpose();
    const Row ddots = scale * p.array() * (dp.array() - p.dot(dp));
    dq.matrix().row(query.row) = ddots * query.rows_seen(keys);
    query.rows_seen(dk).noalias() += ddots.transpose() * queries.matrix().row(query.row);
    query.rows_seen(dv).noalias() += p.transpose() * grads.matrix().row(query.row);
  });
  return {.dq = dq.tensor(), .dk = dk.tensor(), .dv = dv.tensor()};
}

}  // namespace backreel::reference

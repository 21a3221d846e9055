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

// The heads of one token and group, and the keys that they list. Rows are those of HostMatrix.
struct List {
  int64_t first_row, heads;
  std::vector<int64_t> key_rows;

  // Its keys are the rows of gather().
  Query query(int64_t head) const { return {first_row + head, 0, std::ssize(key_rows), 1}; }

  HostMatrix gather(const HostMatrix& x) const {
    HostMatrix listed = HostMatrix::zeros({std::ssize(key_rows), x.matrix().cols()});
    for (int64_t i = 0; const int64_t row : key_rows) listed.matrix().row(i++) = x.matrix().row(row);
    return listed;
  }

  void scatter_add(const HostMatrix& listed, const HostMatrix& x) const {
    for (int64_t i = 0; const int64_t row : key_rows) x.matrix().row(row) += listed.matrix().row(i++);
  }
};

// Leaves out the lists that hold only padding.
void for_each_list(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& indices,
                   const std::function<void(const List&)>& visit) {
  check.rank("indices", indices, 4, "[B, T, G, count]");
  const int64_t keys = k.size(1);
  const int64_t groups = k.size(2);
  const int64_t lists = indices.size(2) == 1 ? 1 : groups;
  const int64_t count = indices.size(3);
  const std::vector<int64_t> listed =
      integers(check, "indices", indices, {q.size(0), q.size(1), lists, count});
  for (const int64_t key : listed) {
    check.that(key >= -1 && key < keys, "indices must be from -1 to ", keys - 1, ", but one is ", key);
  }

  for (int64_t token = 0; token < q.size(0) * q.size(1); ++token) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t heads = q.size(2) / groups;
      List list{.first_row = ((token * groups) + group) * heads, .heads = heads, .key_rows = {}};
      for (int64_t slot = 0; slot < count; ++slot) {
        const int64_t key = listed[(((token * lists) + (group % lists)) * count) + slot];
        if (key >= 0) list.key_rows.push_back((((token / q.size(1) * keys) + key) * groups) + group);
      }
      if (!list.key_rows.empty()) visit(list);
    }
  }
}

// q, k and v, or their gradients.
struct Operands {
  HostMatrix q, k, v;

  static Operands of(const Tensor& q, const Tensor& k, const Tensor& v) {
    return {HostMatrix(q), HostMatrix(k), HostMatrix(v)};
  }

  Operands zeros() const {
    const auto like = [](const HostMatrix& x) { return HostMatrix::zeros(x.tensor().shape()); };
    return {like(q), like(k), like(v)};
  }
};

double scale_of(const Tensor& q, std::optional<double> scale) {
  return scale.value_or(q.size(3) > 0 ? 1 / std::sqrt(q.size(3)) : 1);
}

// The scale comes after the subtraction, where its rounding is small however large the scores are.
Row probabilities(const Query& query, const Operands& in, double scale) {
  const Row dots = in.q.matrix().row(query.row) * query.rows_seen(in.k).transpose();
  const double best = scale < 0 ? dots.minCoeff() : dots.maxCoeff();
  if ((std::copysign(1, scale) * dots.array() == -std::numeric_limits<double>::infinity()).all()) {
    return Row::Zero(query.keys);
  }
  const Row weights = dots.unaryExpr([&](double dot) { return std::exp(scale * (dot - best)); });
  return weights / weights.sum();
}

// With p = softmax(s) and y = p v for a query: dv = p^T dy, dp = dy v^T, and ds = p * (dp - p . dp).
void add_gradients(const Query& query, const Row& p, const Operands& in, double scale, const HostMatrix& dy,
                   const Operands& grads) {
  const Row dp = dy.matrix().row(query.row) * query.rows_seen(in.v).transpose();
  const Row ddots = scale * p.array() * (dp.array() - p.dot(dp));
  grads.q.matrix().row(query.row) = ddots * query.rows_seen(in.k);
  query.rows_seen(grads.k).noalias() += ddots.transpose() * in.q.matrix().row(query.row);
  query.rows_seen(grads.v).noalias() += p.transpose() * dy.matrix().row(query.row);
}

Shape result_shape(const Tensor& q, const Tensor& v) { return {q.size(0), q.size(1), q.size(2), v.size(3)}; }

HostMatrix checked_dy(const Checks& check, const Tensor& dy, const Shape& shape) {
  check.that(dy.defined() && dy.shape() == shape, "dy must be ", shape, ", but is ", about(dy));
  return HostMatrix(dy);
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  constexpr Checks check("reference::attention");
  check_shapes(check, q, k, v);
  const double scale = scale_of(q, options.scale);
  const Operands in = Operands::of(q, k, v);
  const HostMatrix out = HostMatrix::zeros(result_shape(q, v));
  for_each_query(check, q, k, options, [&](const Query& query) {
    const Row p = probabilities(query, in, scale);
    out.matrix().row(query.row) = p * query.rows_seen(in.v);
  });
  return out.tensor();
}

AttentionGrads attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const AttentionOptions& options) {
  constexpr Checks check("reference::attention_backward");
  check_shapes(check, q, k, v);
  const HostMatrix dout = checked_dy(check, dy, result_shape(q, v));
  const double scale = scale_of(q, options.scale);
  const Operands in = Operands::of(q, k, v);
  const Operands grads = in.zeros();
  for_each_query(check, q, k, options, [&](const Query& query) {
    add_gradients(query, probabilities(query, in, scale), in, scale, dout, grads);
  });
  return {.dq = grads.q.tensor(), .dk = grads.k.tensor(), .dv = grads.v.tensor()};
}

Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                        const SparseAttentionOptions& options) {
  constexpr Checks check("reference::sparse_attention");
  check_shapes(check, q, k, v);
  const double scale = scale_of(q, options.scale);
  const Operands in = Operands::of(q, k, v);
  const HostMatrix out = HostMatrix::zeros(result_shape(q, v));
  for_each_list(check, q, k, indices, [&](const List& list) {
    const Operands listed{in.q, list.gather(in.k), list.gather(in.v)};
    for (int64_t head = 0; head < list.heads; ++head) {
      const Query query = list.query(head);
      const Row p = probabilities(query, listed, scale);
      if (p.sum() != 0) out.matrix().row(query.row) = p * query.rows_seen(listed.v);
    }
  });
  return out.tensor();
}

AttentionGrads sparse_attention_backward(const Tensor& dy, const Tensor& q, const Tensor& k, const Tensor& v,
                                         const Tensor& indices, const SparseAttentionOptions& options) {
  constexpr Checks check("reference::sparse_attention_backward");
  check_shapes(check, q, k, v);
  const HostMatrix dout = checked_dy(check, dy, result_shape(q, v));
  const double scale = scale_of(q, options.scale);
  const Operands in = Operands::of(q, k, v);
  const Operands grads = in.zeros();
  for_each_list(check, q, k, indices, [&](const List& list) {
    const Operands listed{in.q, list.gather(in.k), list.gather(in.v)};
    const Operands terms{grads.q, HostMatrix::zeros(listed.k.tensor().shape()),
                         HostMatrix::zeros(listed.v.tensor().shape())};
    for (int64_t head = 0; head < list.heads; ++head) {
      const Row p = probabilities(list.query(head), listed, scale);
      if (p.sum() != 0) add_gradients(list.query(head), p, listed, scale, dout, terms);
    }
    list.scatter_add(terms.k, grads.k);
    list.scatter_add(terms.v, grads.v);
  });
  return {.dq = grads.q.tensor(), .dk = grads.k.tensor(), .dv = grads.v.tensor()};
}

}  // namespace backreel::reference

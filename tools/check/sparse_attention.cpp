#include <backreel/elementwise.h>
#include <backreel/indexing.h>
#include <backreel/matmul.h>
#include <backreel/nn.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include <cmath>
#include <map>

#include "tools/check/commands.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

// In f64: the inputs with `dy`, which may be undefined, or something of each of their gradients with y.
struct Operands {
  Tensor q, k, v, y;
};

// The square of the size that each result's rounding error follows, for one list: q and y are [heads, width],
// and k and v [keys, width]. A kernel may round the scores, the probabilities, their gradients and y. The
// terms of a key that is listed several times round alike, so they count as one.
Operands squares_of_list(const Operands& in, const Tensor& repeats, double scale) {
  const auto& [q, k, v, dy] = in;
  const Tensor scores = br::matmul(q, k.transpose(0, 1)) * scale;
  const Tensor p = br::softmax(scores + br::log(repeats), 1);
  // A score's rounding grows with it. Past this bound it would excuse any answer.
  const Tensor of_p = br::square(p) * (1 + br::clamp(br::square(scores) / 4, 0, 8));
  const Tensor of_y = br::maximum(br::square(br::matmul(p, v)), br::matmul(of_p, br::square(v)));
  if (!dy.defined()) return {.q = {}, .k = {}, .v = {}, .y = of_y};

  const Tensor of_dp = br::maximum(br::square(br::matmul(dy, v.transpose(0, 1))),
                                   br::matmul(br::square(dy), br::square(v).transpose(0, 1)));
  // The error of dy . y is the same for all the keys of a head, so in dq it does not average out.
  const Tensor of_delta = br::sum(br::square(dy) * of_y, 1, true);
  const Tensor of_dscores = of_p * (of_dp + of_delta);
  return {.q = (br::matmul(of_dscores, br::square(k)) + of_delta * br::square(br::matmul(p, k))) *
               (scale * scale),
          .k = br::matmul(of_dscores.transpose(0, 1), br::square(q)) * (scale * scale),
          .v = br::matmul(of_p.transpose(0, 1), br::square(dy)),
          .y = of_y};
}

// The distinct keys of a list, and how often it has each.
struct Listed {
  explicit Listed(const Tensor& list) {
    std::map<std::int64_t, double> counts;
    for (const std::int64_t key : list.to_vector<std::int64_t>()) ++counts[key];
    counts.erase(-1);
    for (const auto& [key, count] : counts) {
      keys.push_back(key);
      repeats.push_back(count);
    }
  }

  // Both are contiguous. index_add would copy the whole table for each list.
  void add_rows(const Tensor& table, const Tensor& rows) const {
    const std::int64_t width = rows.size(1);
    const double* from = rows.data<double>();
    auto* to = table.data<double>();
    for (const std::int64_t key : keys) {
      for (std::int64_t i = 0; i < width; ++i) to[(key * width) + i] += *from++;
    }
  }

  std::vector<std::int64_t> keys;
  std::vector<double> repeats;
};

// For one group of one sequence. So an empty list and a key that none lists have a size of 0, and their
// results must be exactly zero.
void fill_squares_of_group(const Operands& squares, const Operands& in, const Tensor& lists, double scale) {
  const Tensor k = in.k.contiguous();
  const Tensor v = in.v.contiguous();
  const Tensor of_dk = br::zeros_like(k);
  const Tensor of_dv = br::zeros_like(v);
  for (std::int64_t query = 0; query < lists.size(0); ++query) {
    const Listed listed(lists.select(0, query));
    if (listed.keys.empty()) continue;
    const Tensor keys = br::tensor(listed.keys);
    const Operands part =
        squares_of_list({in.q.select(0, query), br::embedding(keys, k), br::embedding(keys, v),
                         in.y.defined() ? in.y.select(0, query) : in.y},
                        br::tensor(listed.repeats, {.dtype = br::f64}), scale);
    squares.y.select(0, query).copy_(part.y);
    if (!in.y.defined()) continue;
    squares.q.select(0, query).copy_(part.q);
    listed.add_rows(of_dk, part.k.contiguous());
    listed.add_rows(of_dv, part.v.contiguous());
  }
  squares.k.squeeze(1).copy_(of_dk);
  squares.v.squeeze(1).copy_(of_dv);
}

Operands squares_of(const Operands& in, const Tensor& y, const Tensor& indices, double scale) {
  Operands squares{br::zeros_like(in.q), br::zeros_like(in.k), br::zeros_like(in.v), br::zeros_like(y)};
  const std::int64_t groups = in.k.size(2);
  for (std::int64_t sequence = 0; sequence < in.q.size(0); ++sequence) {
    for (std::int64_t group = 0; group < groups; ++group) {
      const auto part = [&](const Tensor& x) {
        const std::int64_t heads = x.defined() ? x.size(2) / groups : 0;
        return x.defined() ? x.select(0, sequence).slice(1, group * heads, (group + 1) * heads) : x;
      };
      fill_squares_of_group({part(squares.q), part(squares.k), part(squares.v), part(squares.y)},
                            {part(in.q), part(in.k).squeeze(1), part(in.v).squeeze(1), part(in.y)},
                            indices.select(0, sequence).select(1, group % indices.size(2)), scale);
    }
  }
  return squares;
}

// Without a `v`, the values are the first columns of k: as many as the result has.
Tensor values_of(const Case& given, const Tensor& k) {
  if (given.has("v")) return given.floats("v").to(br::f64);
  const Tensor result = given[given.has("dy") ? "dy" : "y"];
  kChecks.that(
      k.dim() == 4 && result.dim() == 4 && result.size(3) <= k.size(3),
      "without a v, the values are the first columns of k. So k must be [B, S, G, D], and y and dy [B, "
      "T, H, Dv] with a Dv up to D, but they are ",
      about(given["k"]), " and ", about(result));
  return k.slice(3, 0, result.size(3));
}

}  // namespace

const Op kSparseAttention{"sparse_attention",
                          {"q", "k", "indices"},
                          {"v", "dy"},
                          {{"y"}, {"dq", {{"dy"}}}, {"dk", {{"dy"}}}, {"dv", {{"dy"}, {"v"}}}}};

bool check_sparse_attention(const Flags& flags, std::ostream& out) {
  const Case given(kSparseAttention, flags);
  const auto wide = [&](const std::string& name) {
    return given.has(name) ? given.floats(name).to(br::f64) : Tensor{};
  };
  const Tensor q = wide("q");
  const Tensor k = wide("k");
  const Tensor v = values_of(given, k);
  const Tensor dy = wide("dy");
  const Tensor indices = given["indices"];
  const Tensor y = br::reference::sparse_attention(q, k, v, indices, {flags.scale});
  const br::reference::AttentionGrads grads =
      dy.defined() ? br::reference::sparse_attention_backward(dy, q, k, v, indices, {flags.scale})
                   : br::reference::AttentionGrads{};
  const Operands squares =
      squares_of({q, k, v, dy}, y, indices, flags.scale.value_or(1 / std::sqrt(q.size(3))));

  Verdict verdict(flags, given);
  const auto add = [&](const std::string& name, const Tensor& expected, const Tensor& of_terms) {
    verdict.add_computed(name, given[name], expected, br::maximum(br::sqrt(of_terms), br::abs(expected)));
  };
  const auto with_values = [&](const Tensor& of_k, const Tensor& of_v) {
    return given.has("v") ? of_k : br::cat({of_k.slice(3, 0, v.size(3)) + of_v, of_k.slice(3, v.size(3))}, 3);
  };
  add("y", y, squares.y);
  if (dy.defined()) {
    add("dq", grads.dq, squares.q);
    add("dk", with_values(grads.dk, grads.dv), with_values(squares.k, squares.v));
    add("dv", grads.dv, squares.v);
  }
  if (!given.has("v")) verdict.remark("v", message("taken to be the first ", v.size(3), " columns of k"));
  return verdict.print(out);
}

}  // namespace checker

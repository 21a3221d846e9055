#include <backreel/elementwise.h>
#include <backreel/matmul.h>
#include <backreel/reductions.h>
#include <backreel/reference.h>

#include "tools/check/commands.h"
#include "tools/check/topk.h"

namespace checker {
namespace {

// In f64.
struct Indexer {
  explicit Indexer(const Case& given)
      : q(given.floats("q").to(br::f64)),
        k(given.floats("k").to(br::f64)),
        weights(given.floats("weights").to(br::f64)) {}

  Tensor q, k, weights;
};

// One head's products, [B, T, S], and the squares of the sizes that their rounding errors follow.
struct Products {
  Products(const Indexer& in, std::int64_t head)
      : values(br::matmul(in.q.select(2, head), in.k.transpose(1, 2))),
        squares(br::maximum(br::square(values),
                            br::matmul(br::square(in.q.select(2, head)), br::square(in.k).transpose(1, 2)))) {
  }

  Tensor values, squares;
};

// Every relu counts as open, since a product that is rounded may cross zero.
Tensor scales_of_scores(const Indexer& in, const Tensor& scores) {
  Tensor squares = br::zeros_like(scores.squeeze(3));
  for (std::int64_t head = 0; head < in.q.size(2); ++head) {
    squares = squares + br::square(in.weights.slice(2, head, head + 1)) * Products(in, head).squares;
  }
  return br::sqrt(squares).unsqueeze(3);
}

// Whether each of the scores lies in its query's window.
Tensor inside_windows(const Case& given, const br::Shape& scores) {
  const br::Shape queries{scores[0], scores[1]};
  const auto bound = [&](const char* name, std::int64_t open) {
    const Tensor bounds = given.has(name) ? given[name] : br::full(queries, open, {.dtype = br::i64});
    kChecks.that(
        bounds.shape() == queries && !br::is_floating_point(bounds.dtype()) && bounds.dtype() != br::boolean,
        name, " must be integers of shape ", queries, ", but is ", about(bounds));
    return bounds.to(br::i64).unsqueeze(2);
  };
  const Tensor keys = br::arange(scores[2]);
  const Tensor inside = (keys >= bound("starts", 0)) & (keys < bound("ends", scores[2]));
  kChecks.that(br::sum(inside).item<std::int64_t>() > 0, "there is nothing to judge: no window holds a key");
  return inside.unsqueeze(3);
}

// Where a product is zero to within `kink` of its size, rounding decides relu's slope. So the terms of dq and
// dk that such products give are in doubt, and may be there or not.
void add_gradients(Verdict& verdict, const Case& given, const Indexer& in, const Tensor& dscores,
                   double kink) {
  const auto [dq, dk, dweights] = br::reference::indexer_scores_backward(dscores, in.q, in.k, in.weights);
  const Tensor of_dq = br::zeros_like(dq);
  const Tensor of_dweights = br::zeros_like(dweights);
  const Tensor dq_doubt = br::zeros_like(dq);
  Tensor of_dk = br::zeros_like(dk);
  Tensor dk_doubt = br::zeros_like(dk);
  for (std::int64_t head = 0; head < in.q.size(2); ++head) {
    const Products products(in, head);
    const Tensor q = in.q.select(2, head);
    const Tensor dproducts = dscores.squeeze(3) * in.weights.slice(2, head, head + 1);
    const Tensor of_dproducts = br::where(products.values > 0, br::square(dproducts), 0);
    const Tensor doubt =
        br::where(br::abs(products.values) < kink * br::sqrt(products.squares), br::abs(dproducts), 0);
    of_dq.select(2, head).copy_(br::matmul(of_dproducts, br::square(in.k)));
    dq_doubt.select(2, head).copy_(br::matmul(doubt, br::abs(in.k)));
    of_dk = of_dk + br::matmul(of_dproducts.transpose(1, 2), br::square(q));
    dk_doubt = dk_doubt + br::matmul(doubt.transpose(1, 2), br::abs(q));
    of_dweights.select(2, head).copy_(br::sum(br::square(dscores.squeeze(3)) * products.squares, 2));
  }
  const auto add = [&](const std::string& name, const Tensor& exact, const Tensor& squares,
                       const Tensor& doubt) {
    if (!verdict.check_shape(name, given[name], exact)) return;
    const Tensor nearest = br::maximum(br::minimum(given[name].to(br::f64), exact + doubt), exact - doubt);
    // Their NaN must not become the expected value.
    verdict.add_computed(name, given[name], br::where(br::abs(nearest) >= 0, nearest, exact),
                         br::sqrt(squares) + doubt);
  };
  add("dq", dq, of_dq, dq_doubt);
  add("dk", dk, of_dk, dk_doubt);
  verdict.add_computed("dweights", given["dweights"], dweights, br::sqrt(of_dweights));
}

}  // namespace

const Op kIndexerScores{
    "indexer_scores",
    {"q", "k", "weights"},
    {"starts", "ends", "dscores"},
    {{"scores"}, {"dq", {{"dscores"}}}, {"dk", {{"dscores"}}}, {"dweights", {{"dscores"}}}}};

bool check_indexer_scores(const Flags& flags, std::ostream& out) {
  const Case given(kIndexerScores, flags);
  const Indexer in(given);
  const Tensor scores = br::reference::indexer_scores(in.q, in.k, in.weights);
  const Tensor inside = inside_windows(given, scores.shape());

  Verdict verdict(flags, given);
  if (verdict.check_shape("scores", given["scores"], scores)) {
    // From f64, since the narrowest floats have no arithmetic.
    const Tensor theirs = br::where(inside, given["scores"].to(br::f64), 0).to(given["scores"].dtype());
    verdict.add_computed("scores", theirs, br::where(inside, scores, 0), scales_of_scores(in, scores));
  }
  if (given.has("dscores")) {
    const Tensor dscores = given.floats("dscores").to(br::f64);
    kChecks.that(dscores.shape() == scores.shape(), "dscores must be ", scores.shape(), ", but is ",
                 about(given["dscores"]));
    add_gradients(verdict, given, in, br::where(inside, dscores, 0), flags.is_tf32 ? 4e-3 : 1e-5);
  }
  return verdict.print(out);
}

const Op kIndexerTopK{"indexer_topk", {"q", "k", "weights"}, {"starts", "ends"}, {{"indices"}}};

// A selection is valid if it is the exact one of some scores that would pass.
bool check_indexer_topk(const Flags& flags, std::ostream& out) {
  const Case given(kIndexerTopK, flags);
  const Indexer in(given);
  const Tensor scores = br::reference::indexer_scores(in.q, in.k, in.weights);
  Verdict verdict(flags, given);
  add_selection(verdict, flags, given, scores, verdict.allowance(scores, scales_of_scores(in, scores)));
  return verdict.print(out);
}

}  // namespace checker

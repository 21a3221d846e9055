#include <backreel/elementwise.h>
#include <backreel/indexing.h>
#include <backreel/reference.h>

#include <cmath>
#include <iomanip>

#include "tools/check/commands.h"
#include "tools/check/verdict.h"

namespace checker {
namespace {

using Integers = std::vector<std::int64_t>;

// Each query with one chosen point. To the reference, each pair is a batch of its own.
struct Pairs {
  Pairs(const Case& given, const Tensor& chosen)
      : x(given["x"]), points(br::index_select(given["y"], 0, chosen)), ids(br::arange(chosen.numel())) {}

  Tensor distances() const {
    return br::reference::nearest_with_distances(x, points, ids, ids).squared_distances;
  }
  br::reference::NearestGrads grads(const Tensor& ddistances) const {
    return br::reference::nearest_backward(ddistances, x, points, ids, ids);
  }

  Tensor x, points, ids;
};

// Their indices, with the reference's in place of any that is outside the query's batch.
Integers valid_or_best(const Case& given, Integers theirs, const Integers& best) {
  const std::int64_t points = given["y"].size(0);
  const Integers batch = given.has("batch_y") ? given["batch_y"].to_vector<std::int64_t>() : Integers(points);
  for (size_t row = 0; row < theirs.size(); ++row) {
    const bool exists = theirs[row] >= 0 && theirs[row] < points;
    if (!exists || batch[theirs[row]] != batch[best[row]]) theirs[row] = best[row];
  }
  return theirs;
}

Tally judge_choices(const Case& given, const br::Nearest& expected, const Flags& flags) {
  const auto theirs = given["indices"].to_vector<std::int64_t>();
  const auto best = expected.indices.to_vector<std::int64_t>();
  const Integers valid = valid_or_best(given, theirs, best);
  const auto distances = Pairs(given, br::tensor(valid)).distances().to_vector<double>();
  const auto min_distances = expected.squared_distances.to_vector<double>();

  Tally tally;
  for (size_t row = 0; row < theirs.size(); ++row) {
    const double excess = distances[row] - min_distances[row];
    if (theirs[row] == best[row]) {
      tally.add(Choice::same);
    } else if (theirs[row] != valid[row]) {
      tally.add(Choice::wrong,
                message("row ", row, " has ", theirs[row], ", which is no row of y in its batch"));
    } else if (distances[row] == min_distances[row] || std::isnan(min_distances[row])) {
      tally.add(Choice::other_tie);
    } else if (excess <= flags.atol.value_or(0) + (flags.rtol.value_or(0) * min_distances[row])) {
      tally.add(Choice::near_tie);
    } else {
      tally.add(Choice::wrong, message("row ", row, " has ", theirs[row], " at squared distance ",
                                       std::setprecision(17), distances[row], ", but ", best[row], " is at ",
                                       min_distances[row], std::setprecision(2), " (an --rtol over ",
                                       excess / min_distances[row], " would allow that)"));
    }
  }
  return tally;
}

// Adds the rows that belong to each point of y.
Tensor sum_by_point(const Tensor& rows, const Tensor& chosen, const Tensor& y) {
  Tensor sums = br::zeros(y.shape(), {.dtype = br::f64});
  const std::int64_t features = y.dim() == 1 ? 1 : y.size(1);
  const auto points = chosen.to_vector<std::int64_t>();
  const auto values = rows.to_vector<double>();
  auto* first = sums.data<double>();
  for (size_t i = 0; i < values.size(); ++i) {
    first[(points[i / features] * features) + (i % features)] += values[i];
  }
  return sums;
}

}  // namespace

const Op kNearest{"nearest",
                  {"x", "y"},
                  {"batch_x", "batch_y", "ddistances"},
                  {{"indices"},
                   {"squared_distances"},
                   {"dx", {{"ddistances"}, {"indices"}}},
                   {"dy", {{"ddistances"}, {"indices"}}}}};

bool check_nearest(const Flags& flags, std::ostream& out) {
  const Case given(kNearest, flags.path);
  const br::Nearest expected = br::reference::nearest_with_distances(given.floats("x"), given.floats("y"),
                                                                     given["batch_x"], given["batch_y"]);
  Verdict verdict(flags, given);
  // If their indices are valid, the distances and gradients are checked against those.
  Tensor chosen = expected.indices;
  if (verdict.check_shape("indices", given["indices"], expected.indices)) {
    const Tally tally = judge_choices(given, expected, flags);
    verdict.add_choices("indices", chosen.shape(), tally);
    if (tally.count(Choice::wrong) == 0) chosen = given["indices"].to(br::i64);
  }

  const Pairs pairs(given, chosen);
  const Tensor distances = pairs.distances();
  verdict.add_computed("squared_distances", given["squared_distances"], distances, distances);
  if (given.has("dx") || given.has("dy")) {
    const auto [dx, dpoints] = pairs.grads(given.floats("ddistances"));
    verdict.add_computed("dx", given["dx"], dx, dx);
    const Tensor term_sizes = br::sqrt(sum_by_point(br::square(dpoints), chosen, given["y"]));
    verdict.add_sums("dy", given["dy"], sum_by_point(dpoints, chosen, given["y"]), term_sizes);
  }
  return verdict.print(out);
}

}  // namespace checker

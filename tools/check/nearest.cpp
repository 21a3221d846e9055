// nearest and knn. The first is the second with k = 1, and results that lack that axis.
#include <backreel/reference.h>

#include "tools/check/commands.h"
#include "tools/check/neighbours.h"
#include "tools/check/pairs.h"
#include "tools/check/ranking.h"

namespace checker {
namespace {

using Integers = std::vector<std::int64_t>;

Op search_op(const char* name, const char* distances) {
  const std::vector<Op::AnyOf> needs{{"ddistances"}, {"indices"}};
  return {name,
          {"x", "y"},
          {"batch_x", "batch_y", "ddistances"},
          {{"indices"}, {distances}, {"dx", needs}, {"dy", needs}}};
}

Integers batch_ids(const Case& given, const std::string& points) {
  const Tensor ids = given["batch_" + points];
  return ids.defined() ? ids.to_vector<std::int64_t>() : Integers(given[points].size(0));
}

std::vector<Neighbour> zipped(const Tensor& indices, const Tensor& distances) {
  const Integers rows = indices.to_vector<std::int64_t>();
  std::vector<Neighbour> all;
  all.reserve(rows.size());
  for (const double distance : distances.to_vector<double>()) all.push_back({rows[all.size()], distance});
  return all;
}

std::vector<Finding> judge_queries(const Case& given, const br::Knn& expected, const Flags& flags) {
  const bool is_padded = expected.indices.dim() == 2;
  const std::int64_t k = is_padded ? expected.indices.size(1) : 1;
  const Integers batch_x = batch_ids(given, "x");
  const Integers batch_y = batch_ids(given, "y");
  std::vector<Finding> findings(batch_x.size(), {Choice::same});

  // An index that the query may not choose has no distance.
  Integers rows = given["indices"].to_vector<std::int64_t>();
  for (std::int64_t at = 0; at < std::ssize(rows); ++at) {
    const std::int64_t query = at / k;
    const std::int64_t row = rows[at];
    const bool is_in_batch = row >= 0 && row < std::ssize(batch_y) && batch_y[row] == batch_x[query];
    if (is_in_batch ? !flags.exclude_self || row != query : row == -1 && is_padded) continue;
    findings[query] = {
        Choice::wrong, "an invalid index",
        message("has ", row,
                is_in_batch ? ", which is the query itself" : ", which is no row of y in its batch")};
    rows[at] = -1;
  }

  const Tensor valid = br::tensor(rows, expected.indices.shape());
  const auto theirs = zipped(valid, Pairs(given["x"], given["y"], valid, flags.metric).distances().values);
  const auto best = zipped(expected.indices, expected.distances);
  for (size_t query = 0; query < findings.size(); ++query) {
    if (findings[query].choice == Choice::wrong) continue;
    findings[query] = judge_neighbours(std::span(theirs).subspan(query * k, k),
                                       std::span(best).subspan(query * k, k), flags);
  }
  return findings;
}

bool check_search(const Case& given, const br::Knn& expected, const std::string& distances_name,
                  const Flags& flags, std::ostream& out) {
  Verdict verdict(flags, given);
  // If their indices are valid, the distances and gradients are checked against those.
  const bool are_valid =
      verdict.check_shape("indices", given["indices"], expected.indices) &&
      add_findings(verdict, expected.indices.shape(), judge_queries(given, expected, flags));
  const Pairs pairs(given["x"], given["y"], are_valid ? given["indices"] : expected.indices, flags.metric);
  if (given.has(distances_name)) {
    const auto [values, scale] = pairs.distances();
    verdict.add_computed(distances_name, given[distances_name], values, scale);
  }
  if (given.has("dx") || given.has("dy")) {
    const auto [dx, dy] = pairs.gradients(given.floats("ddistances"));
    verdict.add_computed("dx", given["dx"], dx.values, dx.scale);
    verdict.add_sums("dy", given["dy"], dy.values, dy.scale);
  }
  return verdict.print(out);
}

}  // namespace

const Op kNearest = search_op("nearest", "squared_distances");
const Op kKnn = search_op("knn", "distances");

bool check_nearest(const Flags& flags, std::ostream& out) {
  const Case given(kNearest, flags);
  const auto [distances, indices] = br::reference::nearest_with_distances(
      given.floats("x"), given.floats("y"), given["batch_x"], given["batch_y"]);
  return check_search(given, {distances, indices}, "squared_distances", flags, out);
}

bool check_knn(const Flags& flags, std::ostream& out) {
  const Case given(kKnn, flags);
  kChecks.that(!flags.unsorted || given.has("indices"), "with --unsorted the case must hold indices");
  const std::int64_t k = k_of(flags, {given["indices"], given["distances"]}, 2, 1);
  const br::KnnOptions options{.batch_x = given["batch_x"],
                               .batch_y = given["batch_y"],
                               .metric = flags.metric,
                               .exclude_self = flags.exclude_self};
  return check_search(given, br::reference::knn(given.floats("x"), given.floats("y"), k, options),
                      "distances", flags, out);
}

}  // namespace checker

#include "tools/check/ranking.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iterator>
#include <limits>

namespace checker {
namespace {

using Positions = std::vector<std::int64_t>;

Positions sorted(std::span<const std::int64_t> positions) {
  Positions result(positions.begin(), positions.end());
  std::ranges::sort(result);
  return result;
}

// Those of `these` that `those` lack, from the lowest score up.
Positions only_in(const Positions& these, const Positions& those, std::span<const double> scores) {
  Positions result;
  std::ranges::set_difference(these, those, std::back_inserter(result));
  std::ranges::stable_sort(result, is_lower, [&](std::int64_t position) { return scores[position]; });
  return result;
}

// Whether `theirs`, which is sorted, is the best once each score has moved by its slack in their favour.
bool is_best_within_slack(const RankedRow& row, const Positions& theirs) {
  double lowest_taken = std::numeric_limits<double>::quiet_NaN();
  double highest_left = -std::numeric_limits<double>::infinity();
  for (std::int64_t position = row.begin; position < row.end; ++position) {
    if (std::ranges::binary_search(theirs, position)) {
      lowest_taken = std::min(lowest_taken, row.scores[position] + row.slack[position], is_lower);
    } else {
      highest_left = std::max(highest_left, row.scores[position] - row.slack[position], is_lower);
    }
  }
  return !is_lower(lowest_taken, highest_left);
}

}  // namespace

bool is_lower(double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

std::int64_t k_of(const Flags& flags, const br::Tensors& results, int rank, int axis) {
  if (flags.k) {
    kChecks.that(*flags.k > 0, "-k must be 1 or more, but is ", *flags.k);
    return *flags.k;
  }
  const Tensor& result = *std::ranges::find_if(results, &Tensor::defined);
  kChecks.that(result.dim() == rank, "the results must have ", rank, " axes, but one is ", about(result));
  kChecks.that(result.size(axis) > 0, "there is nothing to judge: the results are ", about(result));
  return result.size(axis);
}

Judgement judge(const RankedRow& row, std::span<const std::int64_t> answer) {
  if (std::ranges::equal(answer, row.best)) return {Choice::same};

  const auto padding = std::ranges::count(row.best, -1);
  if (const auto given = std::ranges::count(answer, -1); given != padding) {
    return {Choice::wrong, message("has ", given, " entries of -1, but should have ", padding)};
  }
  for (const std::int64_t position : answer) {
    if (position == -1 || (position >= row.begin && position < row.end)) continue;
    return {Choice::wrong, message("has ", position, ", outside [", row.begin, ", ", row.end, ")")};
  }
  const Positions theirs = sorted(answer);
  const auto repeat = std::adjacent_find(theirs.begin() + padding, theirs.end());
  if (repeat != theirs.end()) return {Choice::wrong, message("has ", *repeat, " twice")};

  const auto tie = [&](std::int64_t a, std::int64_t b) {
    return !is_lower(row.scores[a], row.scores[b]) && !is_lower(row.scores[b], row.scores[a]);
  };
  const auto scored = [&](std::int64_t position) {
    return message(position, " (score ", std::setprecision(17), row.scores[position], ")");
  };
  const Positions best = sorted(row.best);
  const Positions taken = only_in(theirs, best, row.scores);
  const Positions left_out = only_in(best, theirs, row.scores);
  if (const auto [has, lacks] = std::ranges::mismatch(taken, left_out, tie); has != taken.end()) {
    if (!row.slack.empty()) {
      if (is_best_within_slack(row, theirs)) return {Choice::near_tie};
      return {Choice::wrong, message("has ", scored(taken.front()), ", but lacks ", scored(left_out.back()))};
    }
    return {Choice::wrong, message("has ", scored(*has), ", but lacks ", scored(*lacks))};
  }
  if (row.is_ranked) {
    if (const auto [has, due] = std::ranges::mismatch(answer, row.best, tie); has != answer.end()) {
      return {Choice::wrong, message("has ", scored(*has), " before ", scored(*due),
                                     ". If the order is free, pass --unsorted")};
    }
  }
  return {taken.empty() ? Choice::other_order : Choice::other_tie};
}

}  // namespace checker

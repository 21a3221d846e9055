#include "tools/check/neighbours.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iterator>
#include <map>

#include "tools/check/ranking.h"

namespace checker {
namespace {

using Neighbours = std::vector<Neighbour>;

constexpr std::size_t kListedRows = 10;

bool is_padding(const Neighbour& neighbour) { return neighbour.row == -1; }
bool is_nearer(const Neighbour& a, const Neighbour& b) { return is_lower(a.distance, b.distance); }

Neighbours by_row(std::span<const Neighbour> neighbours) {
  Neighbours sorted;
  std::ranges::remove_copy_if(neighbours, std::back_inserter(sorted), is_padding);
  std::ranges::sort(sorted, {}, &Neighbour::row);
  return sorted;
}

Neighbours only_in(const Neighbours& these, const Neighbours& those) {
  Neighbours result;
  std::ranges::set_difference(these, those, std::back_inserter(result), {}, &Neighbour::row, &Neighbour::row);
  return result;
}

// An answer that prefers `worse` to `better`, which is nearer.
Finding judge_preference(const Neighbour& worse, const Neighbour& better, const char* kind,
                         const char* relation, const Flags& flags) {
  const double excess = worse.distance - better.distance;
  const double size = std::abs(better.distance);
  if (std::isfinite(excess) && excess <= flags.atol.value_or(0) + (flags.rtol.value_or(0) * size)) {
    return {Choice::near_tie};
  }
  std::string why =
      message("has ", worse.row, flags.metric == br::Metric::euclidean ? " at squared" : " at", " distance ",
              std::setprecision(17), worse.distance, relation, better.row, " is at ", better.distance);
  if (std::isfinite(excess)) {
    why += message(size > 0 ? " (an --rtol over " : " (an --atol over ", std::setprecision(2),
                   size > 0 ? excess / size : excess, " would allow that)");
  }
  return {Choice::wrong, kind, why, excess};
}

// By the pair that is furthest out of order.
Finding judge_order(std::span<const Neighbour> answer, const Flags& flags) {
  constexpr const char* kKind = "the right set in a wrong order";
  if (!std::ranges::is_partitioned(answer, std::not_fn(is_padding))) {
    return {Choice::wrong, kKind, "has -1 before a neighbour"};
  }
  Finding worst{Choice::same};
  Neighbour furthest = answer.front();
  for (const Neighbour& next : answer) {
    if (is_padding(next)) break;
    if (!is_nearer(next, furthest)) {
      furthest = next;
    } else if (const Finding found = judge_preference(furthest, next, kKind, ", but the later ", flags);
               found.choice > worst.choice || is_lower(worst.excess, found.excess)) {
      worst = found;
    }
  }
  return worst;
}

}  // namespace

Finding judge_neighbours(std::span<const Neighbour> answer, std::span<const Neighbour> best,
                         const Flags& flags) {
  if (std::ranges::equal(answer, best, {}, &Neighbour::row, &Neighbour::row)) return {Choice::same};
  const Neighbours theirs = by_row(answer);
  const Neighbours right = by_row(best);
  if (const auto repeat = std::ranges::adjacent_find(theirs, {}, &Neighbour::row); repeat != theirs.end()) {
    return {Choice::wrong, "a repeated index", message("has ", repeat->row, " twice")};
  }
  if (theirs.size() != right.size()) {
    return {Choice::wrong, "wrong padding",
            message("has ", answer.size() - theirs.size(), " entries of -1, but should have ",
                    best.size() - right.size())};
  }

  Finding set{Choice::other_order};
  if (const Neighbours taken = only_in(theirs, right); !taken.empty()) {
    const Neighbour worst = std::ranges::max(taken, is_nearer);
    const Neighbour missed = std::ranges::min(only_in(right, theirs), is_nearer);
    set = is_nearer(missed, worst)
              ? judge_preference(worst, missed, "a wrong set", ", but the missing ", flags)
              : Finding{Choice::other_tie};
  }
  if (flags.unsorted) return set;
  const Finding order = judge_order(answer, flags);
  return order.choice > set.choice ? order : set;
}

bool add_findings(Verdict& verdict, const br::Shape& shape, const std::vector<Finding>& findings) {
  Tally tally;
  std::map<std::string, std::vector<std::size_t>> rows_by_kind;
  for (std::size_t row = 0; row < findings.size(); ++row) {
    const Finding& found = findings[row];
    tally.add(found.choice, message("row ", row, " ", found.why));
    if (found.choice == Choice::wrong) rows_by_kind[found.kind].push_back(row);
  }
  verdict.add_choices("indices", shape, tally);
  for (const auto& [kind, rows] : rows_by_kind) {
    std::string text = message(kind, " in ", rows.size(), " of ", findings.size(), " rows: ");
    for (std::size_t i = 0; i < std::min(rows.size(), kListedRows); ++i) {
      text += message(i > 0 ? ", " : "", rows[i]);
    }
    if (rows.size() > kListedRows) text += " and more";
    const std::size_t worst =
        std::ranges::max(rows, is_lower, [&](auto row) { return findings[row].excess; });
    if (findings[worst].excess > 0) {
      text += message(". The worst is row ", worst, ", by a distance of ", std::setprecision(2),
                      findings[worst].excess);
    }
    verdict.remark("indices", text);
  }
  return rows_by_kind.empty();
}

}  // namespace checker

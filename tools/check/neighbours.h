#pragma once

#include <span>

#include "tools/check/verdict.h"

namespace checker {

// A row of y, or -1 for none, with its exact distance from a query.
struct Neighbour {
  std::int64_t row;
  double distance;
};

struct Finding {
  Choice choice;
  // For a wrong one: its kind, what follows "row N", and how much too far the worse point is.
  std::string kind = {}, why = {};
  double excess = 0;
};

// One query's answer beside the reference's. It holds rows that the query may choose, and -1.
Finding judge_neighbours(std::span<const Neighbour> answer, std::span<const Neighbour> best,
                         const Flags& flags);

// Tallies the queries' findings, and says which have each kind of wrong answer. Returns whether none has.
bool add_findings(Verdict& verdict, const br::Shape& shape, const std::vector<Finding>& findings);

}  // namespace checker

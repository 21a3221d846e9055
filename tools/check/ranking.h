#pragma once

#include <span>

#include "tools/check/verdict.h"

namespace checker {

// NaN ranks above all else, and -0 equals +0.
bool is_lower(double a, double b);

// From the flag, or else from the first of these tensors that there is.
std::int64_t k_of(const Flags& flags, const br::Tensors& results, int rank, int axis);

// One row of a top-k, and what makes an answer to it valid.
struct RankedRow {
  std::span<const double> scores;
  // The candidates.
  std::int64_t begin, end;
  // The reference's, padded with -1 where there are too few.
  std::span<const std::int64_t> best;
  // Whether an answer must rank them as `best` does.
  bool is_ranked;
  // How far from each score the answer's own may have been, or nothing. Only for answers that are not ranked.
  std::span<const double> slack = {};
};

struct Judgement {
  Choice choice;
  // For a wrong one, what follows "row N".
  std::string why = {};
};

Judgement judge(const RankedRow& row, std::span<const std::int64_t> answer);

}  // namespace checker

#pragma once

#include <span>
#include <vector>

#include "ops/nearest/cpu/bound.h"

namespace backreel::detail::cpu {

struct Candidate {
  int32_t score;
  int32_t point;  // Counted from the first of the search.
};

// One query's threshold, and the candidates that have passed it. Scores alone lower the threshold, so most
// candidates are dropped again before they cost a distance in f64.
class Shortlist {
 public:
  // How many candidates are enough, unless there are near ties.
  static int64_t usual_capacity(int64_t needed) { return (3 * needed) + 13; }

  // `lowest` has room for as many scores as points are needed.
  void reset(const IntegerBound& bound, const QueryTerms& terms, std::span<int32_t> lowest,
             std::span<Candidate> room) {
    bound_ = &bound;
    terms_ = terms;
    lowest_ = lowest;
    room_ = room;
    count_ = 0;
    threshold_ = IntegerBound::kLast;
    std::ranges::fill(lowest, IntegerBound::kLast);
  }

  int32_t threshold() const { return threshold_; }

  // Given that the answer has no greater distance.
  void limit_to(double distance) { threshold_ = std::min(threshold_, bound_->threshold(distance, terms_)); }

  // Where one point is needed, a block's least score spares collecting the others.
  void preview(int32_t least_score);

  // Lowers the threshold by these new candidates, and keeps those that still pass. False if the list is now
  // so long that the caller must take() it.
  bool add(std::span<Candidate> found);

  // Empties the list. The result is valid until the next add().
  std::span<Candidate> take();

  // Moves to the front those with a score among the lowest, and returns their number.
  size_t partition(std::span<Candidate> candidates) const;

 private:
  bool lower(int32_t score);
  std::span<Candidate> passing(std::span<Candidate> candidates) const;

  const IntegerBound* bound_ = nullptr;
  QueryTerms terms_;
  std::span<int32_t> lowest_;  // A heap of the lowest scores, with the highest of them on top.
  std::span<Candidate> room_;  // The caller's, or grown_.
  std::vector<Candidate> grown_;
  size_t count_ = 0;
  int32_t threshold_ = IntegerBound::kLast;
};

}  // namespace backreel::detail::cpu

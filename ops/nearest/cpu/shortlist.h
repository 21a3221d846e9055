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
  // Enough room, unless there are near ties.
  static int64_t usual_capacity(int64_t needed) { return (2 * needed) + 14; }

  void reset(const IntegerBound& bound, const QueryTerms& terms, int64_t needed, std::span<Candidate> room) {
    bound_ = &bound;
    terms_ = terms;
    needed_ = needed;
    room_ = room;
    count_ = 0;
    threshold_ = enough_ = IntegerBound::kLast;
  }

  int32_t threshold() const { return threshold_; }

  // Given that the answer has no greater distance.
  void limit_to(double distance) { threshold_ = std::min(threshold_, bound_->threshold(distance, terms_)); }

  // Given that as many points as are needed have this score or a lower one.
  void limit_by_score(int32_t score) {
    if (score >= enough_ || score == IntegerBound::kUnbounded) return;
    enough_ = score;
    threshold_ = std::min(threshold_, bound_->threshold_after(score, terms_));
  }

  // Adds candidates, which it may overwrite. False if the list is now so long that the caller must take() it.
  bool add(std::span<Candidate> found);

  // Empties the list. The result is valid until the next add().
  std::span<Candidate> take();

  // Moves about as many as are needed to the front, those with the lowest scores, and returns their number.
  size_t partition(std::span<Candidate> candidates) const;

 private:
  // Lowers the threshold by the scores of the list and of `found`, and drops from both what no longer passes.
  void sweep(std::span<Candidate>& found);

  const IntegerBound* bound_ = nullptr;
  QueryTerms terms_;
  int64_t needed_ = 0;
  std::span<Candidate> room_;  // The caller's, or grown_.
  std::vector<Candidate> grown_;
  size_t count_ = 0;
  int32_t threshold_ = IntegerBound::kLast;
  int32_t enough_ = IntegerBound::kLast;  // The lowest score that limit_by_score() was given.
};

}  // namespace backreel::detail::cpu

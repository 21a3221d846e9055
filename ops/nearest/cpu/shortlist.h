#pragma once

#include <span>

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
  static int64_t capacity(int64_t needed) { return (3 * needed) + 29; }

  Shortlist() = default;
  // `lowest` has room for `needed` scores, and `candidates` for capacity(needed).
  Shortlist(const IntegerBound& bound, const QueryTerms& terms, int64_t needed, int32_t* lowest,
            Candidate* candidates)
      : bound_(&bound), terms_(terms), needed_(needed), lowest_(lowest), candidates_(candidates) {
    std::fill_n(lowest, needed, IntegerBound::kLast);
  }

  int32_t threshold() const { return threshold_; }

  // Given that the answer has no greater distance.
  void limit_to(double distance) { threshold_ = std::min(threshold_, bound_->threshold(distance, terms_)); }

  // Where one point is needed, a block's least score spares collecting the others.
  void preview(int32_t least_score);

  // Lowers the threshold by these new candidates, and keeps those that still pass. Returns the ones for which
  // there is no room, which the caller must refine, after those of take().
  std::span<Candidate> add(std::span<Candidate> found);

  // Empties the list. The result is valid until the next add().
  std::span<Candidate> take();

  // Moves to the front those with the `needed` lowest scores so far, and returns their number.
  size_t partition(std::span<Candidate> candidates) const;

 private:
  bool lower(int32_t score);
  std::span<Candidate> passing(std::span<Candidate> candidates) const;

  const IntegerBound* bound_ = nullptr;
  QueryTerms terms_;
  int64_t needed_ = 0, count_ = 0;
  int32_t* lowest_ = nullptr;  // A heap of the lowest scores, with the highest of them on top.
  Candidate* candidates_ = nullptr;
  int32_t threshold_ = IntegerBound::kLast;
};

}  // namespace backreel::detail::cpu

#pragma once

#include <span>
#include <vector>

#include "ops/nearest/nearest_params.h"

namespace backreel::detail::cpu {

// The best k of the neighbours that it is offered, in any order. They collect in a buffer, which is cut back
// to k whenever it holds twice that, so an offer takes constant time on average.
class BestNeighbours {
 public:
  void reset(int64_t k) {
    k_ = k;
    limit_ = {};
    kept_.clear();
  }

  // What a neighbour must beat to be kept.
  const Neighbour& limit() const { return limit_; }

  void offer(Neighbour neighbour) {
    if (neighbour.distance > limit_.distance || !neighbour.beats(limit_)) return;
    if (k_ > 1) return keep(neighbour);
    limit_ = neighbour;
  }

  // Makes limit() the k-th best so far, if there are that many.
  void cut();

  // Best first.
  std::span<const Neighbour> sorted() { return k_ > 1 ? sort() : std::span(&limit_, 1); }

 private:
  void keep(Neighbour neighbour);
  std::span<Neighbour> sort();

  int64_t k_ = 1;
  Neighbour limit_;
  std::vector<Neighbour> kept_;  // Unused with a k of 1.
};

}  // namespace backreel::detail::cpu

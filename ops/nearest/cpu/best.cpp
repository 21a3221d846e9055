#include "ops/nearest/cpu/best.h"

#include <algorithm>

namespace backreel::detail::cpu {
namespace {

constexpr auto kBeats = [](const Neighbour& a, const Neighbour& b) {
  return a.distance < b.distance || (!(a.distance > b.distance) && a.beats(b));
};

}  // namespace

void BestNeighbours::keep(Neighbour neighbour) {
  if (kept_.empty()) kept_.reserve(2 * std::min<int64_t>(k_, 32));
  kept_.push_back(neighbour);
  if (std::ssize(kept_) / 2 == k_) cut();
}

void BestNeighbours::cut() {
  if (std::ssize(kept_) < k_) return;
  std::nth_element(kept_.begin(), kept_.begin() + k_ - 1, kept_.end(), kBeats);
  kept_.erase(kept_.begin() + k_, kept_.end());
  limit_ = kept_.back();
}

std::span<Neighbour> BestNeighbours::sort() {
  cut();
  std::ranges::sort(kept_, kBeats);
  return kept_;
}

}  // namespace backreel::detail::cpu

#include "ops/nearest/cpu/shortlist.h"

#include <utility>

namespace backreel::detail::cpu {
namespace {

// How many near ties may wait to be refined. A burst of them, from one block, suggests points sorted by
// cluster, and then a nearer cluster may yet rule them all out.
constexpr size_t kMaxNearTies = 64, kBurst = 24, kMaxNearTiesInBursts = 1024;

// Wraps kUnbounded round to the highest value, since it says nothing of a distance.
int32_t below(int32_t score) { return static_cast<int32_t>(static_cast<uint32_t>(score) - 1); }

[[gnu::noinline]] int64_t count_at_most(std::span<const Candidate> candidates, int32_t score) {
  int32_t count = 0;
  for (const Candidate& candidate : candidates) count += static_cast<int32_t>(below(candidate.score) < score);
  return count;
}

// Widens the range so that it starts below these scores, and ends at the highest.
[[gnu::noinline]] void include(std::span<const Candidate> candidates, int32_t& low, int32_t& high) {
  int32_t min = low;
  int32_t max = high;
  for (const Candidate& candidate : candidates) {
    min = std::min(min, below(candidate.score));
    max = std::max(max, candidate.score);
  }
  low = min;
  high = max;
}

std::span<Candidate> keep_at_most(std::span<Candidate> candidates, int32_t score) {
  size_t count = 0;
  for (const Candidate candidate : candidates) {
    candidates[count] = candidate;
    count += static_cast<size_t>(candidate.score <= score);
  }
  return candidates.first(count);
}

}  // namespace

// A bisection of the scores' range, whose passes vectorise. A heap or a quickselect would mispredict
// branches.
void Shortlist::sweep(std::span<Candidate>& found) {
  const std::span<Candidate> kept = room_.first(count_);
  const auto count = [&](int32_t score) { return count_at_most(kept, score) + count_at_most(found, score); };
  const int64_t few_enough = needed_ + (needed_ / 16);
  if (std::cmp_greater(kept.size() + found.size(), few_enough) &&
      (needed_ > 1 || enough_ == IntegerBound::kLast)) {
    int32_t low = IntegerBound::kLast;
    int32_t high = IntegerBound::kUnbounded;
    include(kept, low, high);
    include(found, low, high);
    high = std::min(high, enough_);
    int64_t up_to_high = count(high);
    while (up_to_high > few_enough && high - 1 > low) {
      const auto middle = static_cast<int32_t>((int64_t{low} + high) >> 1);
      const int64_t up_to_middle = count(middle);
      const bool suffices = up_to_middle >= needed_;
      low = suffices ? low : middle;
      high = suffices ? middle : high;
      up_to_high = suffices ? up_to_middle : up_to_high;
    }
    if (up_to_high >= needed_) limit_by_score(high);
  }
  count_ = keep_at_most(kept, threshold_).size();
  found = keep_at_most(found, threshold_);
}

bool Shortlist::add(std::span<Candidate> found) {
  bool has_room = true;
  if (count_ + found.size() > room_.size()) {
    sweep(found);
    // A list that stayed nearly full would be swept again and again.
    const size_t count = count_ + found.size();
    const size_t max_ties = found.size() >= kBurst + needed_ ? kMaxNearTiesInBursts : kMaxNearTies;
    const size_t max_count = std::max<size_t>(room_.size(), max_ties + (3 * needed_));
    const size_t capacity = std::max(count, max_count);
    if (count > room_.size() * 3 / 4 && capacity > room_.size()) {
      std::vector<Candidate> grown(capacity);
      std::copy_n(room_.begin(), count_, grown.begin());
      room_ = grown_ = std::move(grown);
    }
    has_room = count <= max_count * 3 / 4;
  }
  for (const Candidate candidate : found) room_[count_++] = candidate;
  return has_room;
}

std::span<Candidate> Shortlist::take() {
  std::span<Candidate> none;
  sweep(none);
  return room_.first(std::exchange(count_, 0));
}

size_t Shortlist::partition(std::span<Candidate> candidates) const {
  const auto is_low = [this](Candidate candidate) { return candidate.score <= enough_; };
  return candidates.size() - std::ranges::partition(candidates, is_low).size();
}

}  // namespace backreel::detail::cpu

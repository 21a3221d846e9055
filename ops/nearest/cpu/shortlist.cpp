#include "ops/nearest/cpu/shortlist.h"

#include <utility>

namespace backreel::detail::cpu {

// Replaces the top of the heap, if this score is lower.
bool Shortlist::lower(int32_t score) {
  int32_t* heap = lowest_;
  if (score >= heap[0] || score == IntegerBound::kUnbounded) return false;
  int64_t hole = 0;
  for (int64_t child = 1; child < needed_; child = (2 * hole) + 1) {
    child += static_cast<int64_t>(heap[std::min(child + 1, needed_ - 1)] > heap[child]);
    if (heap[child] <= score) break;
    heap[hole] = heap[child];
    hole = child;
  }
  heap[hole] = score;
  return true;
}

std::span<Candidate> Shortlist::passing(std::span<Candidate> candidates) const {
  const int32_t threshold = threshold_;
  size_t count = 0;
  for (const Candidate candidate : candidates) {
    candidates[count] = candidate;
    count += static_cast<size_t>(candidate.score <= threshold);
  }
  return candidates.first(count);
}

void Shortlist::preview(int32_t least_score) {
  if (needed_ == 1 && lower(least_score)) limit_to(bound_->max_distance(least_score, terms_));
}

std::span<Candidate> Shortlist::add(std::span<Candidate> found) {
  bool is_lower = false;
  for (const Candidate candidate : found) is_lower |= lower(candidate.score);
  if (is_lower) {
    limit_to(bound_->max_distance(lowest_[0], terms_));
    found = passing(found);
  }
  if (count_ + std::ssize(found) > capacity(needed_)) {
    count_ = std::ssize(take());
    // A list that stayed nearly full would be swept again and again.
    if (count_ + std::ssize(found) > capacity(needed_) * 3 / 4) return found;
  }
  for (const Candidate candidate : found) candidates_[count_++] = candidate;
  return {};
}

std::span<Candidate> Shortlist::take() {
  return passing({candidates_, static_cast<size_t>(std::exchange(count_, 0))});
}

size_t Shortlist::partition(std::span<Candidate> candidates) const {
  const int32_t highest = lowest_[0];
  const auto is_low = [highest](Candidate candidate) { return candidate.score <= highest; };
  return std::partition(candidates.begin(), candidates.end(), is_low) - candidates.begin();
}

}  // namespace backreel::detail::cpu

#include "ops/nearest/cpu/shortlist.h"

#include <utility>

namespace backreel::detail::cpu {
namespace {

// About this many wait to be refined, since a nearer cluster may yet rule them all out.
constexpr size_t kMaxNearTies = 1024;

}  // namespace

// Replaces the top of the heap, if this score is lower.
inline bool Shortlist::lower(int32_t score) {
  int32_t* heap = lowest_.data();
  const int64_t size = std::ssize(lowest_);
  if (score >= heap[0] || score == IntegerBound::kUnbounded) return false;
  int64_t hole = 0;
  for (int64_t child = 1; child < size; child = (2 * hole) + 1) {
    child += static_cast<int64_t>(heap[std::min(child + 1, size - 1)] > heap[child]);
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
  if (lowest_.size() == 1 && lower(least_score)) limit_to(bound_->max_distance(least_score, terms_));
}

bool Shortlist::add(std::span<Candidate> found) {
  bool is_lower = false;
  for (const Candidate candidate : found) is_lower |= lower(candidate.score);
  if (is_lower) {
    limit_to(bound_->max_distance(lowest_[0], terms_));
    found = passing(found);
  }
  const size_t max_count = kMaxNearTies + (3 * lowest_.size());
  bool has_room = true;
  if (count_ + found.size() > room_.size()) {
    count_ = take().size();
    // A list that stayed nearly full would be swept again and again.
    const size_t count = count_ + found.size();
    if (count > room_.size() * 3 / 4 && std::max(count, max_count) > room_.size()) {
      std::vector<Candidate> grown(std::min(4 * count, std::max(count, max_count)));
      std::copy_n(room_.begin(), count_, grown.begin());
      room_ = grown_ = std::move(grown);
    }
    has_room = count <= max_count * 3 / 4;
  }
  for (const Candidate candidate : found) room_[count_++] = candidate;
  return has_room;
}

std::span<Candidate> Shortlist::take() { return passing(room_.first(std::exchange(count_, 0))); }

size_t Shortlist::partition(std::span<Candidate> candidates) const {
  const int32_t highest = lowest_[0];
  const auto is_low = [highest](Candidate candidate) { return candidate.score <= highest; };
  return std::partition(candidates.begin(), candidates.end(), is_low) - candidates.begin();
}

}  // namespace backreel::detail::cpu

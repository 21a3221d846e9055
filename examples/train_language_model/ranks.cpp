#include "ranks.h"

#include <algorithm>

namespace lm {
namespace {

std::vector<std::int64_t> gather_from_all(const br::Communicator& ranks, std::int64_t value) {
  return ranks.all_gather(br::tensor(std::vector{value})).to_vector<std::int64_t>();
}

}  // namespace

Share share_of(std::int64_t sequences, const br::Communicator& ranks) {
  return {.begin = sequences * ranks.rank() / ranks.size(),
          .end = sequences * (ranks.rank() + 1) / ranks.size()};
}

std::optional<int> first_to_differ(const br::Communicator& ranks, std::uint64_t value) {
  const std::vector<std::int64_t> values = gather_from_all(ranks, static_cast<std::int64_t>(value));
  for (int rank = 1; rank < ranks.size(); ++rank) {
    if (values[rank] != values[0]) return rank;
  }
  return std::nullopt;
}

void throw_on_all_ranks(const br::Communicator& ranks, const std::optional<std::string>& problem) {
  const std::vector<std::int64_t> has_problem = gather_from_all(ranks, problem ? 1 : 0);
  const auto first = std::ranges::find(has_problem, 1);
  if (first == has_problem.end()) return;
  throw SharedError(problem.value_or("another rank has failed"),
                    static_cast<int>(first - has_problem.begin()));
}

}  // namespace lm

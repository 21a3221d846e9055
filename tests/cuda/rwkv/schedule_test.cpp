#include "cuda/rwkv/sm90/schedule.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::kRwkvChunk;
using detail::Sequences;
using detail::gpu::rwkv_sm90::Chunk;
using detail::gpu::rwkv_sm90::ChunkSchedule;

ChunkSchedule schedule_of(const Sequences& sequences, int64_t heads, bool reversed, int multiprocessors) {
  detail::Rwkv7Params params{};
  params.sequences = sequences;
  params.heads = heads;
  return ChunkSchedule::of(params, reversed, {.blocks_per_sm = 2, .blocks_per_state = 4}, multiprocessors);
}

Sequences even(int64_t count, int64_t length) {
  Sequences sequences{};
  sequences.count = count;
  sequences.tokens = count * length;
  sequences.even_length = length;
  return sequences;
}

Sequences packed(const std::vector<int64_t>& boundaries) {
  Sequences sequences = even(1, boundaries.back());
  sequences.count = std::ssize(boundaries) - 1;
  sequences.boundaries = {.data = boundaries.data(), .is_64_bit = true};
  return sequences;
}

// As the blocks take them for one head.
std::vector<Chunk> chunks_of(const ChunkSchedule& schedule) {
  std::vector<int64_t> slots(schedule.slots());
  std::iota(slots.begin(), slots.end(), 0);
  if (schedule.is_packed()) std::ranges::stable_sort(slots, {}, [&](int64_t i) { return schedule.key(i); });
  std::vector<Chunk> chunks;
  for (int64_t first = 0; first < schedule.slots(); first += schedule.run) {
    // A block stops at the first ticket that has no chunk.
    if (schedule.in_slot(slots[first]).sequence < 0) break;
    for (int64_t i = first; i == first || !chunks.back().ends_run; ++i) {
      REQUIRE(i < first + schedule.run);
      chunks.push_back(schedule.in_slot(slots[i]));
      REQUIRE(chunks.back().sequence == schedule.in_slot(slots[first]).sequence);
    }
  }
  return chunks;
}

void expect_each_token_in_turn(const ChunkSchedule& schedule) {
  std::vector<std::vector<Chunk>> by_sequence(schedule.sequences.count);
  for (const Chunk& chunk : chunks_of(schedule)) by_sequence.at(chunk.sequence).push_back(chunk);
  for (int64_t sequence = 0; std::vector<Chunk> & chunks : by_sequence) {
    REQUIRE(!chunks.empty());
    for (size_t i = 0; i < chunks.size(); ++i) {
      REQUIRE(chunks[i].step == i);
      REQUIRE(chunks[i].is_last == (i + 1 == chunks.size()));
    }
    if (schedule.reversed) std::ranges::reverse(chunks);
    const detail::Range tokens = schedule.sequences.range(sequence++);
    int64_t next = tokens.begin;
    for (const Chunk& chunk : chunks) {
      REQUIRE(chunk.first_token == next);
      REQUIRE(chunk.tokens == std::min<int64_t>(tokens.end - next, kRwkvChunk));
      next += chunk.tokens;
    }
    REQUIRE(next == tokens.end);
  }
}

TEST_CASE("rwkv7's schedule: every chunk comes once, after the one whose state it needs") {
  int with_runs = 0;
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<int64_t> boundaries{0};
    for (int64_t i = any_between(1, 12); i > 0; --i) {
      boundaries.push_back(boundaries.back() + any_between(0, int64_t{1} << any_between(0, 11)));
    }
    for (const Sequences& sequences : {packed(boundaries), even(any_between(1, 9), any_between(1, 3000))}) {
      const ChunkSchedule schedule =
          schedule_of(sequences, any_between(1, 8), trial % 2 == 1, 1 + (trial % 3));
      with_runs += schedule.run > 1 ? 1 : 0;
      expect_each_token_in_turn(schedule);
    }
  }
  CHECK(with_runs > 20);
}

TEST_CASE("rwkv7's schedule: a long packed sequence is spread among the short ones") {
  const std::vector<int64_t> boundaries{0, 32, 64, 192};
  std::vector<int> sequences;
  for (const Chunk& chunk : chunks_of(schedule_of(packed(boundaries), 1, false, 132))) {
    sequences.push_back(chunk.sequence);
  }
  CHECK(sequences == std::vector{2, 2, 0, 1, 2, 2});
}

TEST_CASE("rwkv7's schedule: few states take few blocks, and no runs") {
  const ChunkSchedule few = schedule_of(even(1, 100'000), 8, false, 132);
  CHECK(few.blocks == 32);
  CHECK(few.run == 1);
  const ChunkSchedule many = schedule_of(even(100, 100'000), 8, false, 132);
  CHECK(many.blocks == 264);
  CHECK(many.run > 1);
}

}  // namespace
}  // namespace backreel::testing

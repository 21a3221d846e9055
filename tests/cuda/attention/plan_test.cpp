#include "cuda/attention/plan.h"

#include <algorithm>
#include <map>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::AttentionParams;
using detail::KernelChoice;
using namespace detail::gpu;

constexpr GpuTraits kH100{
    .multiprocessors = 132, .compute_capability = 90, .shared_bytes_per_block = 227 << 10};
constexpr GpuTraits kA100{
    .multiprocessors = 108, .compute_capability = 80, .shared_bytes_per_block = 163 << 10};
constexpr GpuTraits kAda{
    .multiprocessors = 128, .compute_capability = 89, .shared_bytes_per_block = 99 << 10};

// It has no data, so reading any would crash.
AttentionParams causal(int64_t batch, int64_t queries, int64_t keys, int64_t heads, int64_t groups,
                       int64_t width, DType dtype = bf16) {
  AttentionParams params{};
  params.dtype = dtype;
  params.batch = params.sequences.count = batch;
  params.queries = params.sequences.even_length = queries;
  params.sequences.tokens = batch * queries;
  params.keys = keys;
  params.heads = heads;
  params.groups = groups;
  params.width = params.value_width = width;
  params.causal = true;
  return params;
}

CPU_TEST("attention's plan: tensor cores take 16-bit rows of whole vectors, on every card") {
  const auto has_shape = [](const AttentionParams& params, const GpuTraits& gpu) {
    return std::pair{plan_attention(params, gpu, {}).shape.has_value(),
                     plan_attention_backward(params, gpu, {}).shape.has_value()};
  };
  constexpr std::pair kBoth{true, true};
  constexpr std::pair kNeither{false, false};
  for (const GpuTraits& gpu : {kH100, kA100, kAda}) {
    for (const int64_t width : {8, 64, 80, 128})
      CHECK(has_shape(causal(2, 500, 500, 8, 2, width), gpu) == kBoth);
    for (const int64_t width : {4, 65, 264})
      CHECK(has_shape(causal(2, 500, 500, 8, 2, width), gpu) == kNeither);
    CHECK(has_shape(causal(2, 500, 500, 8, 2, 64, f32), gpu) == kNeither);
    CHECK(has_shape(causal(1, 1 << 28, 8, 8, 1, 64), gpu) == kNeither);
  }
  CHECK(has_shape(causal(2, 500, 500, 8, 2, 256), kA100) == kBoth);
  CHECK(has_shape(causal(2, 500, 500, 8, 2, 256), kAda) == std::pair{true, false});
  const AttentionParams usual = causal(2, 500, 500, 8, 2, 128);
  CHECK(plan_attention_backward(usual, kA100, {}).shape ==
        plan_attention_backward(usual, kH100, {.choice = KernelChoice::portable}).shape);
  CHECK(!plan_attention(usual, kH100, {.choice = KernelChoice::plain}).shape);
}

CPU_TEST(
    "attention's plan: Hopper's kernels take widths up to 128, but not decoding, and a test can force "
    "either") {
  const auto is_hopper = [](const AttentionParams& params, const GpuTraits& gpu,
                            KernelChoice choice = KernelChoice::automatic) {
    return std::pair{plan_attention(params, gpu, {.choice = choice}).is_hopper,
                     plan_attention_backward(params, gpu, {.choice = choice}).is_hopper};
  };
  constexpr std::pair kBoth{true, true};
  constexpr std::pair kNeither{false, false};
  for (const int64_t width : {8, 64, 80, 128}) {
    const AttentionParams params = causal(2, 500, 500, 14, 2, width, f16);
    CHECK(is_hopper(params, kH100) == kBoth);
    CHECK(is_hopper(params, kH100, KernelChoice::portable) == kNeither);
    CHECK(is_hopper(params, kA100, KernelChoice::tuned) == kNeither);
    CHECK(plan_attention(params, kH100, {}).schedule.tiles.tile_rows % 7 == 0);
  }
  CHECK(is_hopper(causal(2, 500, 500, 8, 2, 136), kH100) == kNeither);
  CHECK(is_hopper(causal(2, 500, 500, 8, 2, 64, f32), kH100) == kNeither);
  CHECK(!is_hopper(causal(2, 500, 500, 257, 1, 64), kH100).first);
  CHECK(!is_hopper(causal(2, 1, 500, 8, 2, 64), kH100).first);
  CHECK(is_hopper(causal(2, 1, 500, 8, 2, 64), kH100, KernelChoice::tuned) == kBoth);
}

CPU_TEST("attention's plan: keys are split only where the rows would leave SMs idle") {
  const ForwardSchedule decoding = plan_attention(causal(1, 1, 32768, 32, 8, 128), kH100, {}).schedule;
  CHECK(decoding.tiles.tile_rows == 16);
  CHECK(decoding.blocks() >= kH100.multiprocessors);
  CHECK(plan_attention(causal(1, 1, 100, 32, 8, 128), kH100, {}).schedule.splits == 1);
  CHECK(plan_attention(causal(4, 4096, 4096, 32, 8, 128), kH100, {}).schedule.splits == 1);
}

CPU_TEST("attention's schedule: blocks cover each row and the keys that it sees once") {
  for_each_seed(40, [] {
    const bool is_packed = any_bool();
    const int64_t queries = any_between(1, 200);
    const int64_t groups = any_between(1, 3);
    AttentionParams params =
        causal(is_packed ? 1 : any_between(1, 3), queries, is_packed ? queries : any_between(1, 700),
               groups * any_between(1, 3), groups, 64);
    params.window = any_bool() ? 0 : any_between(1, params.keys);
    const std::vector<int64_t> boundaries = any_boundaries(queries, any_between(1, 9));
    if (is_packed) {
      params.sequences.boundaries = {.data = boundaries.data(), .is_64_bit = true};
      params.sequences.count = std::ssize(boundaries) - 1;
    }
    ForwardSchedule schedule =
        plan_attention(params, any_bool() ? kH100 : kA100, {.split = any_bool()}).schedule;
    schedule.tiles.section = any_between(1, schedule.tiles.slices);

    // For each row: the blocks that had it, and its keys less those that they took.
    std::map<int64_t, std::pair<int64_t, int64_t>> rows;
    const int64_t heads = params.heads_per_group();
    for (int64_t block = 0; block < schedule.blocks(); ++block) {
      const QueryTile tile = schedule.find(params, block);
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
        const detail::Range seen = tile.problem.keys_of({row / heads, (row / heads) + 1});
        auto& [blocks, keys_left] =
            rows[params.row_of(tile.problem, row / heads, (tile.group * heads) + (row % heads))];
        keys_left +=
            (blocks++ == 0 ? seen.size() : 0) - (seen.clamp(tile.keys.end) - seen.clamp(tile.keys.begin));
      }
    }
    CHECK(std::ssize(rows) == params.rows());
    CHECK(std::ranges::all_of(
        rows, [&](const auto& row) { return row.second == std::pair{schedule.splits, int64_t{0}}; }));
  });
}

// Or a block of the backward could wait for one that never starts.
CPU_TEST("attention's schedule: a tile of keys has a later ticket than the one before it") {
  for_each_seed(20, [] {
    const AttentionParams params = causal(any_between(1, 5), 100, any_between(1, 2000), 6, 3, 64);
    TileSlots tiles = plan_attention_backward(params, kH100, {}).key_tiles;
    tiles.section = any_between(1, tiles.slices);
    tiles.band = any_between(1, tiles.slots);
    std::vector<bool> has_started(tiles.count());
    for (int64_t ticket = 0; ticket < tiles.count(); ++ticket) {
      const TileSlots::Tile tile = tiles.find(params, ticket, false);
      REQUIRE(!has_started.at(tile.slot));
      REQUIRE((tile.first_row == 0 || has_started.at(tile.slot - 1)));
      has_started.at(tile.slot) = true;
    }
  });
}

}  // namespace
}  // namespace backreel::testing

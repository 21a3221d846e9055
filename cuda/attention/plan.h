#pragma once

#include <algorithm>
#include <optional>

#include "cuda/attention/schedule.h"
#include "cuda/attention/shapes.h"
#include "cuda/runtime/gpu.h"
#include "ops/common/kernel_override.h"

// Which kernel takes a call of attention, and how its blocks are laid out. No value in device memory has a
// say.
namespace backreel::detail::gpu {

struct ForwardPlan {
  // In kForwardShapes, or in Hopper's. None stands for the plain kernel.
  std::optional<int> shape;
  bool is_hopper = false;
  ForwardSchedule schedule = {};
  int64_t resident_blocks = 0;
};

struct BackwardPlan {
  std::optional<int> shape;  // Likewise.
  bool is_hopper = false;
  TileSlots key_tiles = {};
  int width = 0;     // Padded.
  int dq_parts = 1;  // How many parts of a step's dQ take their turns apart.
};

namespace attention_plan {

// Up to here a group's rows take the decoding tile, once or a few times.
constexpr int64_t kMaxDecodingRows = 48;
constexpr int64_t kL2BytesForKeys = 16 << 20;

// They load 16-byte vectors, and count a sequence's rows and keys in 32 bits.
inline bool fits_tensor_cores(const AttentionParams& params) {
  constexpr int64_t kMaxLength = 1 << 30;
  return element_size(params.dtype) == 2 && params.width % 8 == 0 && params.value_width % 8 == 0 &&
         std::max(params.queries * params.heads_per_group(), params.keys) <= kMaxLength;
}

template <class Shapes, class Predicate>
std::optional<int> first_fit(const Shapes& shapes, const AttentionParams& params,
                             const KernelOverride& forced, const Predicate& suits) {
  if (forced.choice == KernelChoice::plain || !fits_tensor_cores(params)) return std::nullopt;
  const auto found = std::ranges::find_if(shapes, [&](const auto& shape) {
    return shape.width >= std::max(params.width, params.value_width) && suits(shape);
  });
  return found != shapes.end() ? std::optional<int>(found - shapes.begin()) : std::nullopt;
}

// Its tiles are too large for decoding, unless a test asks. It numbers them in 32 bits.
inline bool may_take_hopper(const AttentionParams& params, const GpuTraits& gpu, const KernelOverride& forced,
                            bool is_decoding) {
  const bool is_wanted =
      forced.choice == KernelChoice::tuned || (forced.choice == KernelChoice::automatic && !is_decoding);
  return is_wanted && gpu.compute_capability == 90 && params.sequences.count * params.groups <= 1 << 28;
}

template <class Shape>
int64_t resident_blocks(const Shape& shape, const GpuTraits& gpu) {
  int blocks = Shape::kBlocksPerSm;
  while (blocks > 1 && gpu.shared_bytes_for_each(blocks) < shape.shared_bytes()) --blocks;
  return int64_t{blocks} * gpu.multiprocessors;
}

// Of packed sequences, the mean.
inline int64_t length_of(const AttentionParams& params, int64_t tokens) {
  return params.is_packed() ? divide_up(tokens, params.sequences.count) : tokens;
}

inline int64_t within_window(const AttentionParams& params, int64_t length) {
  return params.window > 0 ? std::min(length, params.window) : length;
}

// Splits fill one wave of blocks, and long ones a few, so that the last wave and uneven lengths cost little.
inline int64_t splits_for(int64_t tiles, int64_t resident, int64_t keys, int64_t min_keys) {
  constexpr int64_t kMaxWaves = 4;
  const int64_t to_fill = std::min(resident / tiles, keys / min_keys);
  const int64_t to_balance = std::min(kMaxWaves * resident / tiles, keys / (16 * min_keys));
  // As many as it takes, once each has whole steps.
  const int64_t steps = divide_up(keys, ForwardSchedule::kSplitStep);
  return divide_up(steps, divide_up(steps, std::max<int64_t>({to_fill, to_balance, 1})));
}

// Without its order of tiles, and its splits.
inline ForwardPlan forward_tiles(const AttentionParams& params, const GpuTraits& gpu,
                                 const KernelOverride& forced, bool is_decoding) {
  const int64_t heads = params.heads_per_group();
  const auto with_rows = [&](int64_t rows) {
    return ForwardSchedule{TileSlots::of(params, params.queries, heads, static_cast<int>(rows)), 1};
  };
  // TMA loads a tile of whole tokens.
  if (const auto index =
          first_fit(kHopperForwardShapes, params, forced, [&](const HopperForwardShape& shape) {
            return may_take_hopper(params, gpu, forced, is_decoding) && heads <= shape.rows();
          })) {
    return {index, true, with_rows(kHopperForwardShapes[*index].rows() / heads * heads), gpu.multiprocessors};
  }
  if (const auto index = first_fit(kForwardShapes, params, forced, [&](const ForwardShape& shape) {
        return shape.shared_bytes() <= gpu.shared_bytes_per_block && (is_decoding || !shape.is_for_decoding);
      })) {
    const ForwardShape& shape = kForwardShapes[*index];
    return {index, false, with_rows(shape.rows()), resident_blocks(shape, gpu)};
  }
  return {std::nullopt, false, with_rows(kPlainAttentionTile), int64_t{2} * gpu.multiprocessors};
}

// A block adds to dQ after the one with the keys before its own. Blocks start one by one as others end, and a
// section is as wide as makes those two start `steps_apart`, so that neither waits.
inline TileSlots key_tiles(const AttentionParams& params, int keys, int step_queries, int64_t resident,
                           int64_t steps_apart) {
  TileSlots tiles = TileSlots::of(params, params.keys, 1, keys);
  const int64_t queries = within_window(params, length_of(params, params.queries) / (params.causal ? 2 : 1));
  const int64_t steps = (1 + (queries / step_queries)) * params.heads_per_group();
  const int64_t sections = std::max<int64_t>(tiles.slices / divide_up(steps_apart * resident, steps), 1);
  tiles.section = divide_up(tiles.slices, sections);
  return tiles;
}

}  // namespace attention_plan

inline ForwardPlan plan_attention(const AttentionParams& params, const GpuTraits& gpu,
                                  const KernelOverride& forced) {
  using namespace attention_plan;
  const bool is_decoding = params.queries * params.heads_per_group() <= kMaxDecodingRows;
  ForwardPlan plan = forward_tiles(params, gpu, forced, is_decoding);
  TileSlots& tiles = plan.schedule.tiles;
  const auto slice_bytes =
      params.keys * (params.width + params.value_width) * static_cast<int64_t>(element_size(params.dtype));
  tiles.section = std::clamp<int64_t>(kL2BytesForKeys / slice_bytes, 1, tiles.slices);

  const int64_t splits =
      splits_for(tiles.count(), plan.resident_blocks, within_window(params, length_of(params, params.keys)),
                 ForwardSchedule::kSplitStep * (is_decoding ? 1 : 4));
  plan.schedule.splits = splits;
  if (forced.split) plan.schedule.splits = *forced.split ? std::max<int64_t>(splits, 3) : 1;
  return plan;
}

inline BackwardPlan plan_attention_backward(const AttentionParams& params, const GpuTraits& gpu,
                                            const KernelOverride& forced) {
  using namespace attention_plan;
  if (const auto index = first_fit(kHopperBackwardShapes, params, forced, [&](const HopperBackwardShape&) {
        return may_take_hopper(params, gpu, forced, false);
      })) {
    const HopperBackwardShape& shape = kHopperBackwardShapes[*index];
    // At this speed the next block must find Q, dY and dQ still in L2, and that takes narrow sections. Bands
    // then keep the long tiles of the last section from starting last.
    constexpr int64_t kBand = 8;
    TileSlots tiles = key_tiles(params, HopperBackwardShape::kKeys, shape.queries(), gpu.multiprocessors, 3);
    tiles.band = std::min(kBand, tiles.slots);
    return {index, true, tiles, shape.width, HopperBackwardShape::kWarpgroups};
  }
  if (const auto index = first_fit(kBackwardShapes, params, forced, [&](const BackwardShape& shape) {
        return shape.shared_bytes() <= gpu.shared_bytes_per_block;
      })) {
    const BackwardShape& shape = kBackwardShapes[*index];
    return {index, false, key_tiles(params, shape.keys(), shape.queries, resident_blocks(shape, gpu), 8),
            shape.width};
  }
  return {std::nullopt, false, TileSlots::of(params, params.keys, 1, kPlainAttentionTile)};
}

}  // namespace backreel::detail::gpu

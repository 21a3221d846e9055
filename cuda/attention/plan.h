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
  std::optional<int> shape;  // In kForwardShapes. None stands for the plain kernel.
  ForwardSchedule schedule;
};

struct BackwardPlan {
  std::optional<int> shape;  // In kBackwardShapes.
  TileSlots key_tiles;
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
std::optional<int> first_fit(const Shapes& shapes, const AttentionParams& params, const GpuTraits& gpu,
                             const KernelOverride& forced, const Predicate& suits) {
  if (forced.choice == KernelChoice::plain || !fits_tensor_cores(params)) return std::nullopt;
  const auto found = std::ranges::find_if(shapes, [&](const auto& shape) {
    return shape.width >= std::max(params.width, params.value_width) &&
           shape.shared_bytes() <= gpu.shared_bytes_per_block && suits(shape);
  });
  return found != shapes.end() ? std::optional<int>(found - shapes.begin()) : std::nullopt;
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

}  // namespace attention_plan

inline ForwardPlan plan_attention(const AttentionParams& params, const GpuTraits& gpu,
                                  const KernelOverride& forced) {
  using namespace attention_plan;
  const bool is_decoding = params.queries * params.heads_per_group() <= kMaxDecodingRows;
  const std::optional<int> shape =
      first_fit(kForwardShapes, params, gpu, forced,
                [&](const ForwardShape& shape) { return is_decoding || !shape.is_for_decoding; });
  TileSlots tiles = TileSlots::of(params, params.queries, params.heads_per_group(),
                                  shape ? kForwardShapes[*shape].rows() : kPlainAttentionTile);
  const auto slice_bytes =
      params.keys * (params.width + params.value_width) * static_cast<int64_t>(element_size(params.dtype));
  tiles.section = std::clamp<int64_t>(kL2BytesForKeys / slice_bytes, 1, tiles.slices);

  const int64_t resident =
      shape ? resident_blocks(kForwardShapes[*shape], gpu) : int64_t{2} * gpu.multiprocessors;
  const int64_t splits =
      splits_for(tiles.count(), resident, within_window(params, length_of(params, params.keys)),
                 ForwardSchedule::kSplitStep * (is_decoding ? 1 : 4));
  if (!forced.split) return {shape, {tiles, splits}};
  return {shape, {tiles, *forced.split ? std::max<int64_t>(splits, 3) : 1}};
}

inline BackwardPlan plan_attention_backward(const AttentionParams& params, const GpuTraits& gpu,
                                            const KernelOverride& forced) {
  using namespace attention_plan;
  const std::optional<int> index =
      first_fit(kBackwardShapes, params, gpu, forced, [](const BackwardShape&) { return true; });
  if (!index) return {index, TileSlots::of(params, params.keys, 1, kPlainAttentionTile)};
  const BackwardShape& shape = kBackwardShapes[*index];
  TileSlots tiles = TileSlots::of(params, params.keys, 1, shape.keys());

  // A block adds to dQ after the one with the keys before its own. Blocks start one by one as others end, and
  // a section is as wide as makes those two start some steps apart, so that neither waits.
  constexpr int64_t kStepsApart = 8;
  const int64_t queries = within_window(params, length_of(params, params.queries) / (params.causal ? 2 : 1));
  const int64_t steps = (1 + (queries / shape.queries)) * params.heads_per_group();
  tiles.section = std::min(divide_up(kStepsApart * resident_blocks(shape, gpu), steps), tiles.slices);
  return {index, tiles};
}

}  // namespace backreel::detail::gpu

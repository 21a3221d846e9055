#pragma once

#include "cuda/nearest/filter_params.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu::nearest {

constexpr int kWordBits = 32;

// Must be called for every query, before any is added.
__device__ inline void clear_fallback(const Fallback& fallback, int query) {
  if (query % kWordBits == 0) fallback.bitmap[query / kWordBits] = 0;
  if (query % Fallback::kSectionQueries == 0) fallback.section_counts[query / Fallback::kSectionQueries] = 0;
  if (query == 0) *fallback.tile_count = 0;
}

// Adds first_query + i for each bit i. They all fall in one word.
__device__ inline void add_to_fallback(const Fallback& fallback, int first_query, uint32_t bits) {
  atomicOr(&fallback.bitmap[first_query / kWordBits], bits << (first_query % kWordBits));
  const int section = first_query / Fallback::kSectionQueries;
  const int earlier = atomicAdd(&fallback.section_counts[section], __popc(bits));
  const int tiles = static_cast<int>(divide_up(earlier, Fallback::kTileQueries));
  if (earlier + __popc(bits) > tiles * Fallback::kTileQueries) {
    fallback.tiles[atomicAdd(fallback.tile_count, 1)] = {section, tiles * Fallback::kTileQueries};
  }
}

// The whole block writes a tile's queries to `listed`, and gets their number. It must sync before reading.
__device__ inline int list_fallback_tile(const Fallback& fallback, int64_t tile_index, int64_t query_count,
                                         int64_t* listed) {
  static_assert(Fallback::kSectionQueries == kBlockThreads * kWordBits);
  __shared__ int warp_counts[kBlockThreads / kWarpThreads];
  const Fallback::Tile tile = fallback.tiles[tile_index];
  const int first_query = (tile.section * Fallback::kSectionQueries) + (threadIdx.x * kWordBits);
  uint32_t bits = first_query < query_count ? fallback.bitmap[first_query / kWordBits] : 0;
  const int inclusive = inclusive_sum(__popc(bits));
  if (lane_index() == kWarpThreads - 1) warp_counts[warp_index()] = inclusive;
  __syncthreads();

  int index = inclusive - __popc(bits) - tile.rank;
  for (int warp = 0; warp < warp_index(); ++warp) index += warp_counts[warp];
  for (; bits != 0 && index < Fallback::kTileQueries; bits &= bits - 1, ++index) {
    if (index >= 0) listed[index] = first_query + __ffs(bits) - 1;
  }
  return min(fallback.section_counts[tile.section] - tile.rank, Fallback::kTileQueries);
}

}  // namespace backreel::detail::gpu::nearest

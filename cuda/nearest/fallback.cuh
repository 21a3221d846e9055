#pragma once

#include "cuda/nearest/filter_params.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

// Writing and reading the list of Leftovers.
namespace backreel::detail::gpu::search {

constexpr int kMarksPerWord = 32;

// For every query, before any is added.
__device__ inline void clear_leftovers(const Leftovers& leftovers, int query) {
  if (query % kMarksPerWord == 0) leftovers.marks[query / kMarksPerWord] = 0;
  if (query % Leftovers::kSectionQueries == 0) {
    leftovers.section_counts[query / Leftovers::kSectionQueries] = 0;
  }
  if (query == 0) *leftovers.tile_count = 0;
}

// Adds first_query + i for each bit i. They all fall in one word.
__device__ inline void add_leftovers(const Leftovers& leftovers, int first_query, uint32_t bits) {
  atomicOr(&leftovers.marks[first_query / kMarksPerWord], bits << (first_query % kMarksPerWord));
  const int section = first_query / Leftovers::kSectionQueries;
  const int earlier = atomicAdd(&leftovers.section_counts[section], __popc(bits));
  const int tiles = static_cast<int>(divide_up(earlier, Leftovers::kTileQueries));
  if (earlier + __popc(bits) > tiles * Leftovers::kTileQueries) {
    leftovers.tiles[atomicAdd(leftovers.tile_count, 1)] = {section, tiles * Leftovers::kTileQueries};
  }
}

// A whole block lists a tile's queries in `listed`, and returns how many there are. It must sync before it
// reads them.
__device__ inline int list_leftovers(const Leftovers& leftovers, int64_t tile_index, int64_t query_count,
                                     int64_t* listed) {
  static_assert(Leftovers::kSectionQueries == kBlockThreads * kMarksPerWord);
  __shared__ int warp_counts[kBlockThreads / kWarpThreads];
  const Leftovers::Tile tile = leftovers.tiles[tile_index];
  const int first_query = (tile.section * Leftovers::kSectionQueries) + (threadIdx.x * kMarksPerWord);
  uint32_t bits = first_query < query_count ? leftovers.marks[first_query / kMarksPerWord] : 0;
  const int through_own = inclusive_sum(__popc(bits));
  if (lane_index() == kWarpThreads - 1) warp_counts[warp_index()] = through_own;
  __syncthreads();

  int place = through_own - __popc(bits) - tile.rank;
  for (int warp = 0; warp < warp_index(); ++warp) place += warp_counts[warp];
  for (; bits != 0 && place < Leftovers::kTileQueries; bits &= bits - 1, ++place) {
    if (place >= 0) listed[place] = first_query + __ffs(bits) - 1;
  }
  return min(leftovers.section_counts[tile.section] - tile.rank, Leftovers::kTileQueries);
}

}  // namespace backreel::detail::gpu::search

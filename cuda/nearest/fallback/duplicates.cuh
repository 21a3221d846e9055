#pragma once

#include <limits>

#include "cuda/nearest/fallback/groups.cuh"
#include "cuda/nearest/rows.cuh"

// Rules out the points that have enough exact copies before them in their batch, since ties go to the lower
// row. No filter could tell those apart. Each function is a phase.
namespace backreel::detail::gpu::nearest {

constexpr int kLastRow = std::numeric_limits<int>::max();

__device__ inline void clear_duplicates(const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  share.for_each(filter.points.count, [&](int row) {
    for (const int slot : {row, filter.points.count + row}) {
      fallback.tags[slot] = 0;
      fallback.first_rows[slot] = kLastRow;
    }
    fallback.copies[row] = 0;
    fallback.cutoffs[row] = filter.needed == 1 ? row : kLastRow;
  });
}

// The sum of term(place, bits) over the words of one row XOR another. The whole warp calls it, and each
// subwarp of `Lanes` has rows of its own.
template <int Lanes, class T, class Term>
__device__ uint64_t sum_over_words(const Row<T>& row, const Row<T>& other, const Term& term) {
  using Words = Pack<uint32_t, sizeof(Chunk<T>) / sizeof(uint32_t)>;
  uint64_t sum = 0;
#pragma unroll 4
  for (int first = lane_index() % Lanes * kChunkColumns; first < row.features();
       first += Lanes * kChunkColumns) {
    const auto words = bits_as<Words>(row.load_chunk(first));
    const auto other_words = bits_as<Words>(other.load_chunk(first));
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) sum += term(first + i, words[i] ^ other_words[i]);
  }
  return warp_reduce<Lanes>(sum, [](uint64_t a, uint64_t b) { return a + b; });
}

__device__ inline uint64_t mix_bits(uint32_t place, uint32_t word) {
  const uint64_t spread = ((uint64_t{place + 1} << 32) | word) * 0x9e3779b97f4a7c15;
  return (spread ^ (spread >> 29)) * 0xd1342543de82ef95;
}

// The rest costs a pass over y, so first each warp looks for two alike among the candidates of one hard
// query.
template <class T>
__device__ void probe_for_copies(const NearestParams& params, const FilterParams& filter, Share share) {
  static_assert(Fallback::kLabelledSlots == kWarpThreads);
  const int hard = filter.fallback.counts->hard;
  const int probes = min(hard, share.count * kBlockThreads / kWarpThreads);
  share.for_each<kWarpThreads>(probes, [&](int probe) {
    const int query = filter.fallback.listed[int64_t{probe} * hard / probes];
    const QueryState state = filter.queries[query];
    const int position = labelled_position(filter, query, state, lane_index());
    Chunk<T> start =
        Row<T>(params.y, position >= 0 ? filter.points.row_at(position, state.batch) : 0, params.features)
            .load_chunk(0);
    uint64_t hash = position >= 0 ? 0 : lane_index() + 1;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) hash += mix_bits(i, __float_as_uint(convert<float>(start[i])));
    const bool has_twin = __popc(__match_any_sync(kFullMask, hash)) > 1;
    if (has_twin || state.threshold == kInfinity) filter.fallback.counts->has_copies = 1;
  });
}

// Rows with one hash meet in a slot, which keeps the first of them.
template <int Lanes, class T>
__device__ void hash_rows(const NearestParams& params, const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  const uint32_t slots = 2 * filter.points.count;
  share.for_each_with_warp<Lanes>(filter.points.count, [&](int row) {
    const bool exists = row < filter.points.count;
    uint64_t hash = sum_over_words<Lanes>(Row<T>(params.y, row, params.features, exists),
                                          Row<T>(params.y, 0, 0), mix_bits);
    if (!exists || lane_index() % Lanes != 0) return;
    hash += mix_bits(kLastRow, filter.points.batch_of(row).begin);
    const uint32_t tag = static_cast<uint32_t>(hash >> 8) | 1;
    uint32_t slot = __umulhi(hash >> 32, slots);
    for (;; slot = slot + 1 == slots ? 0 : slot + 1) {
      // Copies would queue for the atomics.
      const uint32_t seen = __ldcg(&fallback.tags[slot]);
      const uint32_t held = seen != 0 ? seen : atomicCAS(&fallback.tags[slot], 0, tag);
      if (held != 0 && held != tag) continue;
      if (held == 0 || row < __ldcg(&fallback.first_rows[slot])) atomicMin(&fallback.first_rows[slot], row);
      break;
    }
    fallback.originals[row] = slot;
  });
}

// A row is a copy only if its bits are those of its slot's first.
template <int Lanes, class T>
__device__ void find_originals(const NearestParams& params, const FilterParams& filter, Share share) {
  const Fallback& fallback = filter.fallback;
  share.for_each_with_warp<Lanes>(filter.points.count, [&](int row) {
    const bool exists = row < filter.points.count;
    const int first = exists ? fallback.first_rows[fallback.originals[row]] : row;
    const bool may_copy =
        first != row && filter.points.batch_of(first).begin == filter.points.batch_of(row).begin;
    const uint64_t differences = sum_over_words<Lanes>(Row<T>(params.y, row, params.features, may_copy),
                                                       Row<T>(params.y, first, params.features),
                                                       [](int /*place*/, uint32_t bits) { return bits; });
    __syncwarp();
    if (!exists || lane_index() % Lanes != 0) return;
    const bool is_copy = may_copy && differences == 0;
    fallback.originals[row] = is_copy ? first : row;
    if (!is_copy || filter.needed == 1) return;
    // A cutoff may cost a pass over the batch, so few rows get one.
    const int heavy = filter.needed + (filter.points.batch_of(row).size() / 1024);
    if (__ldcg(&fallback.copies[first]) <= heavy && atomicAdd(&fallback.copies[first], 1) == heavy) {
      fallback.heavy_rows[atomicAdd(&fallback.counts->heavy_rows, 1)] = first;
    }
  });
}

// A block counts each heavy row's copies in order, until they are enough.
__device__ inline void find_cutoffs(const FilterParams& filter, Share share) {
  constexpr int kUnroll = 8;
  const Fallback& fallback = filter.fallback;
  for (int i = share.index; i < fallback.counts->heavy_rows; i += share.count) {
    const int original = fallback.heavy_rows[i];
    int counted = 0;
    int end = original;
    while (counted < filter.needed && end < filter.points.count) {
      bool is_copy[kUnroll];
#pragma unroll
      for (int j = 0; j < kUnroll; ++j) {
        const int row = end + (j * kBlockThreads) + threadIdx.x;
        is_copy[j] = row < filter.points.count && fallback.originals[row] == original;
      }
#pragma unroll
      for (int j = 0; j < kUnroll; ++j) {
        if (counted >= filter.needed) break;
        const int copies = __syncthreads_count(is_copy[j]);
        // The last step is only as long as it must be.
        int rows = kBlockThreads;
        for (int step = rows / 2; step > 0 && counted + copies >= filter.needed; step /= 2) {
          if (counted + __syncthreads_count(is_copy[j] && threadIdx.x < rows - step) >= filter.needed) {
            rows -= step;
          }
        }
        counted += copies;
        end += rows;
      }
    }
    if (threadIdx.x == 0) fallback.cutoffs[original] = end - 1;
  }
}

__device__ inline void mark_alive(const FilterParams& filter, Share share) {
  const PackedPoints& points = filter.points;
  const bool has_copies = filter.fallback.counts->has_copies != 0;
  share.for_each_with_warp(round_up(points.count, kPackedTileRows), [&](int position) {
    bool is_alive = position < points.count;
    if (is_alive && has_copies) {
      const int row = points.row_at(position, points.batch_of(position));
      is_alive = row <= filter.fallback.cutoffs[filter.fallback.originals[row]];
    }
    const uint32_t alive = __ballot_sync(kFullMask, is_alive);
    if (lane_index() == 0) filter.fallback.alive[position / kWarpThreads] = alive;
  });
}

}  // namespace backreel::detail::gpu::nearest

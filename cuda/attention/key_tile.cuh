#pragma once

#include <climits>

#include "cuda/attention/backward_workspace.h"
#include "cuda/attention/schedule.h"
#include "cuda/attention/tile.cuh"

namespace backreel::detail::gpu::attention_parts {

// A step of attention's backward: a tile of queries, and a head counted from the group's first.
struct Step {
  int first_query, head;
};

// A range of one sequence's queries or keys.
struct Span {
  int begin, end;

  static __device__ Span of(Range range) {
    return {static_cast<int>(range.begin), static_cast<int>(range.end)};
  }
  __device__ bool contains(int position) const { return position >= begin && position < end; }
};

// What a block of the backward knows of its tile of keys. One thread works it out, and it stays in shared
// memory, which leaves the registers to the mainloop.
template <class T, int Keys, int Queries>
struct KeyTile {
  AttentionProblem problem;
  int64_t group;
  int64_t first_row;  // Of the sequence and the group, in the workspace.
  const T *q, *dy;    // From that row on.
  T* dq;
  unsigned* progress;        // The tile before has the counter before.
  unsigned progress_before;  // What that was last seen to be.
  int first_key, keys;       // How many it stores gradients for: none in an empty slot.
  int heads, first_step_query, steps;
  Span seen_keys;               // Of the sequence. A window may leave out the first.
  Span seeing_any, seeing_all;  // Queries, by what they see of the tile.
  Span seeing_queries;          // Those that see any key of the sequence.
  // It is the first to add to the dQ of the steps from one query on, and the last for those before another.
  int is_first_from, is_last_before;

  // Tiles go to blocks by ticket, so a block only ever waits for one that has started.
  __device__ void take_next(const AttentionBackwardParams& backward, const BackwardWorkspace& workspace,
                            const TileSlots& slots) {
    const unsigned ticket = atomicAdd(workspace.ticket, 1);
    keys = 0;
    if (ticket < kNoTicket) *this = {backward, workspace, slots.find(backward.forward, ticket, false)};
  }

  __device__ KeyTile(const AttentionBackwardParams& backward, const BackwardWorkspace& workspace,
                     const TileSlots::Tile& tile)
      : problem(tile.problem),
        group(tile.group),
        progress(workspace.progress + tile.slot),
        progress_before(0) {
    const AttentionParams& params = backward.forward;
    const Range own{tile.first_row, tile.first_row + Keys};
    first_key = own.begin;
    keys = own.clamp(params.stored_keys(problem)) - own.begin;
    heads = static_cast<uint32_t>(params.heads) / static_cast<uint32_t>(params.groups);
    first_row = params.row_of(problem, 0, group * heads);
    q = problem.at<T>(params.q, 0, group * heads);
    dy = problem.at<T>(backward.dy, 0, group * heads);
    dq = problem.at<T>(backward.dq, 0, group * heads);

    seen_keys = Span::of(problem.keys_of({0, problem.queries}));
    seeing_any = Span::of(problem.queries_of(own));
    seeing_all = Span::of(problem.queries_of_all(own));
    seeing_queries = Span::of(problem.queries_of({0, problem.keys}));
    // Queries that see no key lie in no step, so a NaN in them reaches nothing.
    const auto step_of = [&](int query) { return query - ((query - seeing_queries.begin) % Queries); };
    first_step_query = step_of(seeing_any.end - 1);
    const bool is_seen = seeing_any.begin < seeing_any.end;
    steps = is_seen ? (((first_step_query - step_of(seeing_any.begin)) / Queries) + 1) * heads : 0;

    const Range before = problem.queries_of({0, own.begin});
    const Range after = problem.queries_of({own.end, problem.keys});
    is_first_from = own.begin > 0 ? before.end : 0;
    is_last_before = after.size() > 0 ? step_of(after.begin) : INT_MAX;
  }

  // The last queries come first, as every tile of keys can start on them.
  __device__ Step after(Step step) const {
    return step.head + 1 < heads ? Step{step.first_query, step.head + 1}
                                 : Step{step.first_query - Queries, 0};
  }
  // From 1 up, and the same for all tiles of the sequence.
  __device__ unsigned number_of(Step step) const {
    return (static_cast<unsigned>(seeing_queries.end - 1 - step.first_query) / Queries * heads) + step.head +
           1;
  }
  __device__ bool needs_mask(Step step) const {
    return step.first_query < seeing_all.begin || step.first_query + Queries > seeing_all.end;
  }
  __device__ bool is_first(Step step) const { return step.first_query >= is_first_from; }
  __device__ bool is_last(Step step) const { return step.first_query < is_last_before; }

  __device__ int64_t row_of(const AttentionParams& params, Step step) const {
    return first_row + (step.head * params.queries) + step.first_query;
  }
  static __device__ int64_t offset_in(const Heads& x, Step step) {
    return (step.first_query * x.token_stride) + (step.head * x.head_stride);
  }

  // For a warp that has the whole sum of the rows from `first` on.
  template <int Rows, int Columns>
  __device__ __forceinline__ void store_dq(Accumulator<Rows, Columns>& sum,
                                           const AttentionBackwardParams& backward, Step first,
                                           int first_column) const {
    const auto scale = static_cast<float>(backward.forward.scale);
    const int columns = static_cast<int>(backward.forward.width) - first_column;
    const int rows = seeing_queries.end - first.first_query;
    T* const own = dq + offset_in(backward.dq, {first.first_query + sum.row(0), first.head}) + first_column +
                   sum.column(0);
    sum.for_each_pair([&](int i, int j, const float* two) {
      const uint32_t pair = ptx::round_pair<T>(two[0] * scale, two[1] * scale);
      auto* const target = reinterpret_cast<uint32_t*>(own + (8 * i * backward.dq.token_stride) + (8 * j));
      if (sum.row(i) < rows && 8 * j < columns) __stcg(target, pair);
    });
  }

  // These two are for a warp that has the tile's keys from `own_key` on, as rows.
  template <int Rows>
  __device__ __forceinline__ void mask(Accumulator<Rows, Queries>& scores, Step step, int own_key,
                                       float fill) const {
#pragma unroll
    for (int i = 0; i < scores.kOwnRows; ++i) {
      const int key = first_key + own_key + scores.row(i);
      const Span seeing = Span::of(problem.queries_of({key, key + 1}));
      scores.mask(i, seeing.begin - step.first_query, seeing.end - step.first_query, fill);
    }
  }

  template <int Rows, int Width>
  __device__ __forceinline__ void store(Accumulator<Rows, Width>& gradient, const Heads& result, int width,
                                        float scale, int own_key, SharedTile<T, Width> staging) const {
    const int first_own_key = first_key + own_key;
    // A P of 0 times a NaN must not reach a key that no query sees.
    const Span seen = seen_keys;
    gradient.for_each_pair([&](int i, int /*j*/, float* two) {
      const bool is_seen = seen.contains(first_own_key + gradient.row(i));
      two[0] = is_seen ? two[0] * scale : 0;
      two[1] = is_seen ? two[1] * scale : 0;
    });
    T* const first = problem.at<T>(result, first_own_key, group);
    staging.store_through(gradient, width, [&, rows = keys - own_key](int row) {
      return row < rows ? first + (row * result.token_stride) : nullptr;
    });
  }
};

}  // namespace backreel::detail::gpu::attention_parts

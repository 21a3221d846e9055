#pragma once

#include "cuda/attention/sm90/backward_shared.cuh"

// The warps that move the data of attention's Hopper backward.
namespace backreel::detail::gpu::attention_sm90 {

template <class Shared>
__device__ __forceinline__ void for_each_step(const Shared& shared, const auto& body) {
  Step step{shared.tile.first_step_query, 0};
  for (int done = 0; done < shared.tile.steps; ++done, step = shared.tile.after(step)) body(step, done);
}

// Queries past the last that sees a key of the tile arrive as zeros, and so add nothing.
template <class Shared>
__device__ __forceinline__ void load_tiles(const BackwardArguments& arguments, Shared& shared) {
  const auto& tile = shared.tile;
  const auto batch = static_cast<int>(tile.problem.batch);
  const auto start = static_cast<int>(tile.problem.start);
  const auto group = static_cast<int>(tile.group);
  const HeadsPlace keys{batch, group, start + tile.first_key, start + tile.seen_keys.end};
  shared.keys_full.arrive_expect_tx(2 * sizeof(shared.k));
  shared.k.load(arguments.k, keys, shared.keys_full);
  shared.v.load(arguments.v, keys, shared.keys_full);
  PipelineState<Shared::kStages> state;
  for_each_step(shared, [&](Step step, int /*done*/) {
    const HeadsPlace at{batch, (group * tile.heads) + step.head, start + step.first_query,
                        start + tile.seeing_any.end};
    ptx::Mbarrier& full = shared.pipeline.producer_acquire(state);
    full.arrive_expect_tx(2 * sizeof(shared.q[0]));
    shared.q[state.stage()].load(arguments.q, at, full);
    shared.dy[state.stage()].load(arguments.dy, at, full);
    state.advance();
  });
}

template <class Shared>
__device__ __forceinline__ void load_row_states(const BackwardArguments& arguments, Shared& shared) {
  using Rows = typename Shared::Rows;
  constexpr int kOwn = Shared::kQueries / kWarpThreads;
  PipelineState<Shared::kStages> state;
  for_each_step(shared, [&](Step step, int /*done*/) {
    const int first = lane_index() * kOwn;
    const RowState* source =
        arguments.workspace.rows + shared.tile.row_of(arguments.params.forward, step) + first;
    RowState own[kOwn] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (step.first_query + first + i < shared.tile.seeing_any.end) own[i] = source[i];
    }
    ptx::Mbarrier& full = shared.pipeline.producer_acquire(state);
    auto& rows = shared.rows[state.stage()];
    bool has_large_max = false;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const int pair = (first + i) / 2;
      Rows::pair(rows.offsets, pair / 4, pair % 4) = {own[i].offset, own[i + 1].offset};
      Rows::pair(rows.deltas, pair / 4, pair % 4) = {own[i].delta, own[i + 1].delta};
      has_large_max |= own[i].large_max != 0 || own[i + 1].large_max != 0;
    }
    const unsigned flags = (shared.tile.needs_mask(step) ? Rows::kNeedsMask : 0) |
                           (__any_sync(kFullMask, has_large_max) ? Rows::kHasLargeMax : 0);
    if (lane_index() == 0) {
      rows.step = step;
      rows.flags = flags;
    }
    full.arrive();
    state.advance();
  });
}

// The first block in turn stores its half of dQ, and the next ones add theirs. The last fetches the sum, for
// its consumers to finish.
template <class Shared>
__device__ __forceinline__ void pass_on_dq(const BackwardArguments& arguments, Shared& shared, int half) {
  const auto& tile = shared.tile;
  unsigned* const progress = tile.progress + (half * arguments.key_tiles.count());
  const int first_query = Shared::first_dq_query(half);
  const auto bytes_of = [&](Step step) {
    return min(tile.seeing_queries.end - step.first_query - first_query, DqSquare::kSide) *
           DqSquare::kRowBytes;
  };
  const auto sum_of = [&](Step step) {
    const int64_t row = tile.row_of(arguments.params.forward, step) + first_query;
    return arguments.workspace.dq +
           (((Shared::dq_box(half) * arguments.workspace.row_count) + row) * DqSquare::kSide);
  };
  // The block before is often some steps ahead, so that one read covers them all.
  unsigned progress_before = 0;
  const auto await_turn = [&](Step step) {
    if (progress_before >= tile.number_of(step)) return;
    progress_before = ptx::wait_acquire(progress - 1, tile.number_of(step));
    ptx::fence_proxy_async_global();
  };

  // Each round sends off the square of two steps ago, and makes it ready for this one.
  Step next{tile.first_step_query, 0};
  for (PipelineState<2> state; state.count < tile.steps + 2; state.advance(), next = tile.after(next)) {
    float* const square = &shared.dq[half][state.stage()].rows[0][0].x;
    Step& step = shared.dq_step[half][state.stage()];
    const bool is_sent = state.count >= 2 && !tile.is_last(step) && bytes_of(step) > 0;
    if (is_sent && !tile.is_first(step)) await_turn(step);
    ptx::Mbarrier& ready = shared.dq_pipeline[half].producer_acquire(state);
    if (is_sent) {
      tile.is_first(step) ? ptx::bulk_store(sum_of(step), square, bytes_of(step))
                          : ptx::bulk_add(sum_of(step), square, bytes_of(step));
      ptx::tma_store_commit();
      ptx::tma_store_complete();
      ptx::fence_proxy_async_global();
      ptx::store_release(progress, tile.number_of(step));
    }
    if (state.count >= tile.steps) continue;
    step = next;
    if (tile.is_last(next) && !tile.is_first(next) && bytes_of(next) > 0) {
      await_turn(next);
      ready.arrive_expect_tx(bytes_of(next));
      ptx::bulk_load(square, sum_of(next), bytes_of(next), ready);
    } else {
      ready.arrive();
    }
  }
}

}  // namespace backreel::detail::gpu::attention_sm90

#include "cuda/attention/sparse/key_lists.h"

#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail::gpu {
namespace {

// A warp takes a list.
template <class Index>
struct CompactList {
  SparseAttentionParams params;
  KeyLists lists;
  int64_t* destinations;

  __device__ void operator()(int64_t thread) const {
    constexpr int kInFlight = 16;
    const int64_t own = thread / kWarpThreads;
    const SparseAttentionParams::List list = params.list(lists.numbers.begin + own);
    int64_t* const rows = destinations != nullptr ? destinations + (own * params.count) : nullptr;
    const Index* const indices = static_cast<const Index*>(params.indices.data) + list.first_index;
    int length = 0;
    int64_t bad_slot = -1;
    for (int64_t first = 0; first < params.count; first += kInFlight * kWarpThreads) {
      const auto slot = [&](int i) { return first + (i * kWarpThreads) + lane_index(); };
      Index keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        keys[i] = slot(i) < params.count ? indices[slot(i)] : params.kPadding;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const bool is_key = keys[i] >= 0 && keys[i] < params.keys;
        if (!is_key && keys[i] != params.kPadding) bad_slot = slot(i);
        const unsigned kept = __ballot_sync(kFullMask, is_key);
        const int position = length + __popc(kept & bits_below(lane_index()));
        length += __popc(kept);
        if (!is_key) continue;
        lists.keys_of(own)[position] = static_cast<int>(keys[i]);
        if (rows != nullptr) rows[position] = params.row_of_key(list, keys[i]);
      }
    }
    if (bad_slot >= 0) params.check(list.first_index + bad_slot);
    lists.lengths[own] = length;
    if (rows == nullptr) return;
    for (int64_t i = length + lane_index(); i < params.count; i += kWarpThreads) rows[i] = params.kPadding;
  }
};

}  // namespace

void launch_compact_lists(Gpu device, const SparseAttentionParams& params, const KeyLists& lists,
                          int64_t* destinations) {
  const int64_t threads = lists.numbers.size() * kWarpThreads;
  params.indices.is_64_bit
      ? launch_for_each(device, threads, CompactList<int64_t>{params, lists, destinations})
      : launch_for_each(device, threads, CompactList<int32_t>{params, lists, destinations});
}

}  // namespace backreel::detail::gpu

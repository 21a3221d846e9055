#include <algorithm>

#include "cuda/attention/sparse/launchers.h"
#include "ops/common/kernel_override.h"

namespace backreel::detail {
namespace {

using namespace gpu;

bool starts_with(const Heads& k, const Heads& v) {
  return v.data == k.data && v.batch_stride == k.batch_stride && v.token_stride == k.token_stride &&
         v.head_stride == k.head_stride;
}

bool takes_hopper(const SparseAttentionParams& params, Gpu device) {
  const KernelChoice choice = kernel_override.choice;
  return (choice == KernelChoice::automatic || choice == KernelChoice::tuned) &&
         traits_of(device).compute_capability == 90 && element_size(params.dtype) == 2 &&
         params.width == LatentShape::kWidth && params.value_width == LatentShape::kValueWidth &&
         starts_with(params.k, params.v) && params.heads_per_group() <= LatentShape::kMaxHeads &&
         params.count <= LatentShape::kMaxCount && params.lists() <= 1 << 28;
}

// Calls body(lists) for `numbers`.
void with_key_lists(Gpu device, const SparseAttentionParams& params, Range numbers, int64_t* destinations,
                    const auto& body) {
  const Scratch<int> memory(device, numbers.size() * (params.count + 1));
  const KeyLists lists{numbers, params.count, memory.data() + numbers.size(), memory.data()};
  launch_compact_lists(device, params, lists, destinations);
  body(lists);
}

}  // namespace

void SparseAttentionParams::run(Gpu device) const {
  const bool is_hopper = BACKREEL_WITH_SM90 && takes_hopper(*this, device);
  // The plain kernels keep each head's weights too.
  const auto weight_bytes = is_hopper ? 0 : heads_per_group() * (dtype == f64 ? 8 : 4);
  const int64_t budget = kernel_override.chunk_bytes.value_or(256 << 20);
  const int64_t chunk = std::max<int64_t>(budget / (weight_bytes + 4) / std::max<int64_t>(count, 4), 1);
  for (int64_t first = 0; first < lists(); first += chunk) {
    with_key_lists(device, *this, {first, std::min(first + chunk, lists())}, nullptr,
                   [&](const KeyLists& own) {
                     if (!is_hopper) return launch_plain_sparse_attention(device, *this, own);
                     if constexpr (BACKREEL_WITH_SM90) launch_hopper_sparse_attention(device, *this, own);
                   });
  }
}

void SparseAttentionBackwardParams::run(Gpu device) const {
  with_key_lists(device, forward, lists, destinations, [&](const KeyLists& own) {
    if constexpr (BACKREEL_WITH_SM90) {
      if (takes_hopper(forward, device)) return launch_hopper_sparse_backward(device, *this, own);
    }
    launch_plain_sparse_backward(device, *this, own);
  });
}

}  // namespace backreel::detail

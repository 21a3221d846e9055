#pragma once

#include "cuda/runtime/gpu.h"
#include "ops/attention/sparse_attention_params.h"

namespace backreel::detail::gpu {

// A chunk of sparse attention's lists, as its kernels take them: in i32, and with the padding squeezed out.
// So only a list's last tile needs a mask.
struct KeyLists {
  Range numbers;
  int64_t count;
  int* keys;  // [lists, count].
  int* lengths;

  BACKREEL_HOST_DEVICE int* keys_of(int64_t list) const { return keys + (list * count); }
};

// Fills the lists, and reports any bad index. `destinations` may be null, and is in the lists' new order.
void launch_compact_lists(Gpu device, const SparseAttentionParams& params, const KeyLists& lists,
                          int64_t* destinations);

}  // namespace backreel::detail::gpu

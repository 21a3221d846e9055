#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// Writes the keys or values x [B, T, G, D] into `cache` [B, S, G, D] in place: row b from position
/// lengths[b] on. The lengths are not changed, and may live on the device, so one captured step serves every
/// position. As with copy_(), both tensors must be untracked, except under NoGrad.
void append_to_cache(const Tensor& cache, const Tensor& x, const Tensor& lengths);

/// Appends `k` to `key_cache` and `v` to `value_cache`, in one launch unless the caches share memory. `k`
/// and `v` have one dtype and one T, and the caches one S.
void append_to_cache(const Tensor& key_cache, const Tensor& value_cache, const Tensor& k, const Tensor& v,
                     const Tensor& lengths);

}  // namespace backreel

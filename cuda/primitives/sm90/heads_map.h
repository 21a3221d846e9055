#pragma once

#include "cuda/primitives/sm90/tensor_map.h"
#include "ops/common/heads.h"

namespace backreel::detail::gpu {

// A tensor map of [batch, tokens, heads, width] in which each copy sets its own last token, so that a load
// brings zeros from there on, and a store writes nothing. The axis of tokens starts `tokens` before the
// tensor, and a tile is placed so that this axis ends with its last token. One more axis steps forward by
// tokens, and undoes the displacement.
struct HeadsMap {
  CUtensorMap map;
  int tokens;

  template <class T>
  static HeadsMap of(const Heads& x, const std::array<int64_t, 4>& shape, int box_tokens, int box_heads = 1) {
    const auto [batch, tokens, heads, width] = shape;
    const uintptr_t displaced = reinterpret_cast<uintptr_t>(x.data) - (tokens * x.token_stride * sizeof(T));
    return {make_tensor_map(TmaTile<T, 8>::box(), reinterpret_cast<const void*>(displaced), width,
                            {{heads, x.head_stride, static_cast<uint32_t>(box_heads)},
                             {tokens, x.token_stride, static_cast<uint32_t>(box_tokens)},
                             {tokens + 1, x.token_stride},
                             {batch, x.batch_stride}}),
            static_cast<int>(tokens)};
  }
};

// Where a copy starts and ends. Tokens count from the start of the batch's row.
struct HeadsPlace {
  int batch, head, token, end_token;

  BACKREEL_HOST_DEVICE std::array<int, 5> coordinates(int tokens_of_map, int column = 0) const {
    return {column, head, tokens_of_map - (end_token - token), end_token, batch};
  }
};

}  // namespace backreel::detail::gpu

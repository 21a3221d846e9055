#pragma once

#include <backreel/dtype.h>

#include "core/kernels/visit_dtype.h"
#include "ops/common/index_view.h"

namespace backreel::detail {

// Maps a dense `gathered` [outer, length, inner] to a dense `table` [outer, indices.limit, inner].
struct GatherMap {
  int64_t outer, length, inner;
  BoundedIndices indices;
  // Whether there is an index for each element of `gathered`, or for each position along its middle axis.
  bool per_element;

  // A slice is the adjacent elements that one index selects: `inner` of them, or one.
  BACKREEL_HOST_DEVICE int64_t slice_size() const { return per_element ? 1 : inner; }
  BACKREEL_HOST_DEVICE int64_t slices() const { return outer * length * (per_element ? inner : 1); }
  BACKREEL_HOST_DEVICE int64_t table_slices() const {
    return outer * indices.limit * (per_element ? inner : 1);
  }

  // The table's slice for a slice of `gathered`.
  BACKREEL_HOST_DEVICE int64_t table_slice(int64_t slice) const {
    if (!per_element) return (slice / length * indices.limit) + indices[slice % length];
    return (((slice / (length * inner) * indices.limit) + indices[slice]) * inner) + (slice % inner);
  }
};

struct GatherParams {
  DType dtype;
  GatherMap map;
  const void* table;
  void* gathered;

  void run(Cpu) const;
  void run(Gpu) const;
};

// The transpose of a gather. Terms are widened, and added in an order that follows from the indices alone.
struct ScatterAddParams {
  DType dtype;  // A float, or i64.
  GatherMap map;
  const void* gathered;
  DType table_dtype;  // The same, or the widened one.
  void* table;        // It is added to. In 16 bits each element is rounded once.
  bool distinct;      // A promise that no two slices have one destination.
  // Whether an index of -1 adds nothing. Then `outer` is 1, each slice has an index, and none is checked.
  bool has_padding = false;

  void visit(const auto& body) const { visit_among<float, BFloat16, Half, double, int64_t>(dtype, body); }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

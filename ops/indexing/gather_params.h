#pragma once

#include <backreel/dtype.h>

#include "core/kernels/visit_dtype.h"
#include "ops/common/index_view.h"

namespace backreel::detail {

// Pairs a dense `picked` [outer, picks, inner] with a dense `table` [outer, indices.limit, inner].
struct Picking {
  int64_t outer, picks, inner;
  BoundedIndices indices;
  // Whether there is an index for each element of `picked`, or one for each pick.
  bool per_element;

  // A run is the elements that move together: `inner` of them, or one.
  BACKREEL_HOST_DEVICE int64_t run_length() const { return per_element ? 1 : inner; }
  BACKREEL_HOST_DEVICE int64_t runs() const { return outer * picks * (per_element ? inner : 1); }

  // The run of the table that a run of `picked` pairs with.
  BACKREEL_HOST_DEVICE int64_t table_run(int64_t run) const {
    if (!per_element) return (run / picks * indices.limit) + indices[run % picks];
    return (((run / (picks * inner) * indices.limit) + indices[run]) * inner) + (run % inner);
  }
};

struct GatherParams {
  DType dtype;
  Picking picking;
  const void* table;
  void* picked;

  void run(Cpu) const;
  void run(Gpu) const;
};

// The transpose of a gather. Terms are widened, and added in an order that follows from the indices alone.
struct ScatterAddParams {
  DType dtype;  // A float, or i64.
  Picking picking;
  const void* picked;
  DType table_dtype;  // The same, or the widened one.
  void* table;        // It is added to. In 16 bits it must hold zeros.
  bool distinct;      // A promise that no two runs have one destination.

  void visit(const auto& body) const { visit_among<float, BFloat16, Half, double, int64_t>(dtype, body); }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

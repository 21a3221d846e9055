#pragma once

#include <backreel/dtype.h>

#include <algorithm>
#include <string_view>

#include "ops/common/index_view.h"
#include "ops/common/range.h"
#include "ops/gemm/matrix.h"

namespace backreel::detail {

// Consecutive groups of `rows` rows.
struct Groups {
  IndexView sizes;
  int64_t count, rows;
  FaultSink negative_size, wrong_total;

  // Beyond any real total, and small enough that two can be added.
  static constexpr int64_t kSaturated = int64_t{1} << 61;
  static BACKREEL_HOST_DEVICE int64_t add(int64_t a, int64_t b) {
    return std::min(a + b, int64_t{kSaturated});
  }

  // A negative size is reported and read as 0.
  BACKREEL_HOST_DEVICE int64_t size(int64_t group) const {
    const int64_t size = sizes[group];
    if (size < 0) negative_size.raise(group, size);
    return add(0, size < 0 ? 0 : size);
  }

  BACKREEL_HOST_DEVICE void check_total(int64_t total) const {
    if (total != rows) wrong_total.raise(rows, total);
  }
};

// One matrix product for each group. Forward and both gradients are this one kernel.
struct GmmParams {
  enum class Split : uint8_t {
    // out [rows, n] = a [rows, k] times b [group, k, n]. `a` is row-major, and m is unused.
    rows,
    // out [group, m, n] = a [m, rows] times b [rows, n]. `a` is column-major, `b` row-major, and k is unused.
    depth,
  };

  // What is done to each rounded result, in this order. Only for a kernel whose traits say that it activates.
  struct Finish {
    bool relu = false, square = false;
  };

  Split split;
  DType dtype;
  DType out_dtype;  // The same, or f32 when the split is by depth.
  bool allow_tf32;
  Groups groups;
  Matrices a, b;
  void* out;
  int64_t m, n, k;
  Finish finish = {};

  BACKREEL_HOST_DEVICE Product product(int64_t group, Range rows) const {
    if (split == Split::rows) {
      return {a.offset(rows.begin, 0), group * b.batch_stride, rows.begin * n, rows.size(), n, k};
    }
    return {a.offset(0, rows.begin), b.offset(rows.begin, 0), group * m * n, m, n, rows.size()};
  }

  Matrices out_matrices() const {
    return {.data = out, .batch_stride = m * n, .leading_stride = n, .column_major = false};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Both gradients. Together they keep a GPU busier than one after the other.
struct GmmBackwardParams {
  GmmParams da, db;

  void run(Cpu cpu) const {
    da.run(cpu);
    db.run(cpu);
  }
  void run(Gpu) const;
};

struct GmmTraits {
  std::string_view name;
  bool activates = false;
};

// Asks which kernel a product would take.
struct GmmQuery {
  GmmParams product;
  GmmTraits* traits;

  // The gradient of a fused square comes from the result, for which f16's range is too short.
  void run(Cpu /*cpu*/) const { *traits = {.name = "cpu", .activates = product.dtype != f16}; }
  void run(Gpu) const;
};

}  // namespace backreel::detail

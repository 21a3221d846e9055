#pragma once

#include <backreel/dtype.h>

#include <algorithm>
#include <string_view>

#include "ops/common/index_view.h"
#include "ops/common/range.h"
#include "ops/gemm/activations.h"
#include "ops/gemm/matrix.h"

namespace backreel::detail {

// Consecutive groups of `rows` rows.
struct Groups {
  IndexView sizes;  // Absent for one group of all the rows.
  int64_t count, rows;
  FaultSink negative_size = {}, wrong_total = {};
  bool may_leave_rows = false;  // Whether the last rows may be in no group. No GEMM touches those.

  // Beyond any real total, and small enough that two can be added.
  static constexpr int64_t kSaturated = int64_t{1} << 61;
  static BACKREEL_HOST_DEVICE int64_t add(int64_t a, int64_t b) {
    return std::min(a + b, int64_t{kSaturated});
  }

  // A negative size is reported and read as 0.
  BACKREEL_HOST_DEVICE int64_t size(int64_t group) const {
    const int64_t size = sizes.at_or(group, rows);
    if (size < 0) negative_size.raise(group, size);
    return add(0, size < 0 ? 0 : size);
  }

  BACKREEL_HOST_DEVICE void check_total(int64_t total) const {
    if (total != rows && !may_leave_rows) wrong_total.raise(rows, total);
  }
};

// The axis of a GEMM that the groups divide.
enum class Grouping : uint8_t {
  // Forward and dgrad: out [rows, n] = a [rows, k] times b [group, k, n]. `a` is row-major, and m is unused.
  m,
  // wgrad: out [group, m, n] = a [m, rows] times b [rows, n]. `a` is column-major, `b` row-major, and k is
  // unused.
  k,
};

// The kernel that would take a call.
struct GmmTraits {
  std::string_view name;
  bool fuses_activation;
  bool can_gather = false;  // Whether it has the forms of ops/moe/fused_params.h.
};

// One GEMM for each group.
struct GmmParams {
  Grouping grouping;
  DType dtype;
  DType out_dtype;  // The same, or f32 when K-grouped.
  bool allow_tf32;
  Groups groups;
  Matrices a, b;
  void* out;
  int64_t m, n, k;
  FusedActivation activation = {};  // Only where the traits allow one.

  BACKREEL_HOST_DEVICE GemmProblem problem(int64_t group, Range rows) const {
    if (grouping == Grouping::m) {
      return {a.offset(rows.begin, 0), group * b.batch_stride, rows.begin * n, rows.size(), n, k};
    }
    return {a.offset(0, rows.begin), b.offset(rows.begin, 0), group * m * n, m, n, rows.size()};
  }

  bool is_exact_f32() const { return dtype == f32 && !allow_tf32; }

  Matrices out_matrices() const {
    return {.data = out, .batch_stride = m * n, .leading_stride = n, .column_major = false};
  }

  // Not f16: a fused gradient comes from the output, and a square can overflow or underflow f16.
  GmmTraits traits(Cpu /*cpu*/) const { return {.name = "cpu", .fuses_activation = dtype != f16}; }
  GmmTraits traits(Gpu) const;

  void run(Cpu) const;
  void run(Gpu) const;
};

// dgrad and wgrad. Together they keep a GPU busier than one after the other.
struct GmmBackwardParams {
  GmmParams da, db;

  void run(Cpu cpu) const {
    da.run(cpu);
    db.run(cpu);
  }
  void run(Gpu) const;
};

}  // namespace backreel::detail

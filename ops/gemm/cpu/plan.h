#pragma once

#include <functional>

#include "core/cpu/tasks.h"
#include "core/cpu/vector_level.h"
#include "ops/gemm/gmm_params.h"

namespace backreel::detail::cpu {

// Every kernel sums in one order. K is cut into blocks, and a block's terms are dealt out to `kPhases`
// partial sums in turn. Each of those is accumulated in order, and then they are all added to 0 in order.
constexpr int64_t kBlockK = 256;
// One chain of FMAs for each column cannot keep up with memory when the elements have only 16 bits.
template <class T>
constexpr int kPhases = sizeof(T) == 2 ? 4 : 1;

// The GEMMs of one call of matmul or gmm.
struct GemmBatch {
  DType dtype, out_dtype;
  Matrices a, b;
  const void* addend;  // Laid out like `out`, which it may be. Null for none.
  void* out;
  FusedActivation activation;
  int64_t count;
  // Must be called in order of index, with `rows_before` 0 at first and then as the last call left it.
  std::function<GemmProblem(int64_t index, int64_t& rows_before)> problem;
};

// A rectangle of one GEMM's output. One thread accumulates it over all of K, so the number of threads
// cannot change a result.
struct Block {
  GemmProblem problem;
  Range rows, columns;
};

// Cuts GEMMs into numbered tasks: by GEMM, then by columns, then by rows.
class GemmPlan {
 public:
  // Every level's tile divides these.
  static constexpr int64_t kTaskRows = 24;
  static constexpr int64_t kColumnStep = 32;

  static constexpr int64_t kMaxRows = 44 * kTaskRows;
  static constexpr int64_t kMaxColumnBytes = 1536;

  static constexpr int64_t kMaxSkinnyColumns = 1536;

  explicit GemmPlan(const GemmBatch& batch);

  const GemmBatch& batch() const { return batch_; }
  int64_t tasks() const { return tasks_; }
  int threads() const { return threads_; }
  // Whether stores bypass the cache, which could not keep so large an output until it is read.
  bool is_non_temporal() const { return is_non_temporal_; }

  // A GEMM with so few rows uses each element of b too seldom to repay packing it, which costs more if it
  // must transpose.
  bool is_skinny(const GemmProblem& problem) const { return problem.m <= (batch_.b.column_major ? 12 : 8); }

  // One thread's position in the plan.
  class Cursor {
   public:
    Cursor(const GemmPlan& plan, Tasks& tasks) : plan_(plan), tasks_(tasks) {}

    // The next task, joined with some that follow it down the same columns.
    std::optional<Block> next();
    // What next() will most likely start with.
    std::optional<Block> upcoming();

   private:
    Block block_of(int64_t task);

    const GemmPlan& plan_;
    Tasks& tasks_;
    int64_t following_task_ = 0;
    // The GEMM last looked at. Stepping on from it needs no list of tasks.
    struct {
      GemmProblem problem{};
      Range tasks{0, 0};
      int64_t next_index = 0, rows_before = 0;
    } place_;
  };

 private:
  int64_t columns_of(const GemmProblem& problem) const;
  int64_t tasks_of(const GemmProblem& problem) const;
  int64_t count_tasks() const;

  const GemmBatch& batch_;
  int64_t max_columns_, packed_elements_;
  // Skinny GEMMs are cut into a multiple of this many blocks, so that each thread gets as many.
  int64_t skinny_parts_ = 1;
  int64_t tasks_ = 0;
  int threads_ = 1;
  bool is_non_temporal_ = false;
};

void gemm(Portable, const GemmPlan& plan, Tasks& tasks);
void gemm(Avx2, const GemmPlan& plan, Tasks& tasks);
void gemm(Avx512, const GemmPlan& plan, Tasks& tasks);

}  // namespace backreel::detail::cpu

#pragma once

#include <functional>

#include "core/cpu/tasks.h"
#include "core/cpu/vector_level.h"
#include "ops/gemm/gmm_params.h"

namespace backreel::detail::cpu {

// The matrix products of one call of matmul or gmm.
struct Products {
  DType dtype, out_dtype;
  Matrices a, b;
  const void* addend;  // Laid out like `out`, which it may be. Null for none.
  void* out;
  GmmParams::Finish finish;
  int64_t count;
  // Must be called in order of index, with `rows_before` 0 at first and then as the last call left it.
  std::function<Product(int64_t index, int64_t& rows_before)> product;
};

// A rectangle of one product's output. One thread sums it from start to end, so the number of threads
// cannot change a result.
struct Block {
  Product product;
  Range rows, columns;
};

// Cuts products into numbered tasks: by product, then by columns, then by rows.
class ProductPlan {
 public:
  // Every level's tile divides these.
  static constexpr int64_t kTaskRows = 24;
  static constexpr int64_t kColumnStep = 32;

  static constexpr int64_t kMaxRows = 44 * kTaskRows;
  static constexpr int64_t kMaxColumnBytes = 1536;

  // A product with so few rows uses each element of b too seldom to repay copying it.
  static constexpr int64_t kMaxThinRows = 8;

  explicit ProductPlan(const Products& products);

  const Products& products() const { return products_; }
  int64_t tasks() const { return tasks_; }
  int threads() const { return threads_; }
  // Whether the output is too large for a cache to keep until it is read.
  bool streams() const { return streams_; }

  static bool is_thin(const Product& product) { return product.m <= kMaxThinRows; }

  // One thread's way through the plan.
  class Walk {
   public:
    Walk(const ProductPlan& plan, Tasks& tasks) : plan_(plan), tasks_(tasks) {}

    // The next task, joined with some that follow it down the same columns.
    std::optional<Block> next();
    // What next() will most likely start with.
    std::optional<Block> upcoming();

   private:
    Block block_of(int64_t task);

    const ProductPlan& plan_;
    Tasks& tasks_;
    int64_t following_task_ = 0;
    // The product last looked at. Walking on from it needs no list of tasks.
    struct {
      Product product{};
      Range tasks{0, 0};
      int64_t next_index = 0, rows_before = 0;
    } place_;
  };

 private:
  int64_t columns_of(const Product& product) const;
  int64_t tasks_of(const Product& product) const;
  int64_t count_tasks() const;

  const Products& products_;
  int64_t most_columns_;
  int64_t tasks_ = 0;
  int threads_ = 1;
  bool streams_ = false;
};

void multiply(Portable, const ProductPlan& plan, Tasks& tasks);
void multiply(Avx2, const ProductPlan& plan, Tasks& tasks);
void multiply(Avx512, const ProductPlan& plan, Tasks& tasks);

}  // namespace backreel::detail::cpu

#include "ops/gemm/cpu/plan.h"

#include <algorithm>

namespace backreel::detail::cpu {
namespace {

// Less work than this is done before other threads would have started.
constexpr double kMultiplicationsWorthSharing = 1 << 19;
// An element of an operand or of the output costs about as much as this many multiplications.
constexpr double kElementCost = 8;
constexpr int64_t kThinBlockElements = 1 << 14;
constexpr int64_t kMinTasksPerThread = 2;
constexpr int64_t kStreamedBytes = int64_t{32} << 20;

}  // namespace

ProductPlan::ProductPlan(const Products& products)
    : products_(products), most_columns_(kMaxColumnBytes / (products.dtype == f64 ? 8 : 4)) {
  double cost = 0;
  int64_t out_elements = 0;
  for (int64_t i = 0, rows_before = 0; i < products.count; ++i) {
    const Product product = products.product(i, rows_before);
    if (product.m == 0) continue;
    const auto out = static_cast<double>(product.m * product.n);
    const auto depth = static_cast<double>(product.k);
    cost += (out * depth) + (kElementCost * (out + (depth * static_cast<double>(product.m + product.n))));
    out_elements += product.m * product.n;
    tasks_ += tasks_of(product);
  }
  streams_ = products.addend == nullptr && out_elements * element_size(products.out_dtype) >= kStreamedBytes;
  if (cost < kMultiplicationsWorthSharing) return;

  threads_ = available_threads();
  while (threads_ > 1 && tasks_ < kMinTasksPerThread * threads_ && most_columns_ > kColumnStep) {
    most_columns_ /= 2;
    tasks_ = count_tasks();
  }
}

// The width of a product's blocks, which are about equal.
int64_t ProductPlan::columns_of(const Product& product) const {
  int64_t most = most_columns_;
  // A thin product waits for memory, which is quickest when read in long runs.
  if (is_thin(product)) most *= 4;
  if (is_thin(product) && products_.b.column_major) {
    most = std::clamp(kThinBlockElements / (product.k + 1), kColumnStep, most);
  }
  return divide_up(divide_up(product.n, divide_up(product.n, most)), kColumnStep) * kColumnStep;
}

int64_t ProductPlan::tasks_of(const Product& product) const {
  if (product.m == 0 || product.n == 0) return 0;
  return divide_up(product.m, kTaskRows) * divide_up(product.n, columns_of(product));
}

int64_t ProductPlan::count_tasks() const {
  int64_t count = 0;
  for (int64_t i = 0, rows_before = 0; i < products_.count; ++i) {
    count += tasks_of(products_.product(i, rows_before));
  }
  return count;
}

Block ProductPlan::Walk::block_of(int64_t task) {
  if (task < place_.tasks.begin) place_ = {};
  while (task >= place_.tasks.end) {
    place_.product = plan_.products_.product(place_.next_index++, place_.rows_before);
    place_.tasks = {place_.tasks.end, place_.tasks.end + plan_.tasks_of(place_.product)};
  }
  const Product& product = place_.product;
  const int64_t tasks_down = divide_up(product.m, kTaskRows);
  const int64_t width = plan_.columns_of(product);
  const int64_t row = (task - place_.tasks.begin) % tasks_down * kTaskRows;
  const int64_t column = (task - place_.tasks.begin) / tasks_down * width;
  return {
      product, {row, std::min(product.m, row + kTaskRows)}, {column, std::min(product.n, column + width)}};
}

std::optional<Block> ProductPlan::Walk::next() {
  const std::optional<int64_t> task = tasks_.next();
  if (!task) return std::nullopt;
  Block block = block_of(*task);
  // A tall column is cut into equal parts, since each part packs b again.
  const int64_t rows_left = block.product.m - block.rows.begin;
  const int64_t wanted = divide_up(divide_up(rows_left, divide_up(rows_left, kMaxRows)), kTaskRows) - 1;
  const int64_t joined = wanted > 0 ? tasks_.take_following(wanted) : 0;
  block.rows.end = std::min(block.product.m, block.rows.end + (joined * kTaskRows));
  following_task_ = *task + joined + 1;
  return block;
}

std::optional<Block> ProductPlan::Walk::upcoming() {
  if (following_task_ == plan_.tasks_) return std::nullopt;
  return block_of(following_task_);
}

}  // namespace backreel::detail::cpu

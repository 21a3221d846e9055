#include "distributed/mpi/reduce_rows.h"

#include <array>

#include "core/cpu/parallel.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"

namespace backreel::detail::mpi {
namespace {

// A block's accumulators stay in L1.
constexpr int64_t kBlock = 1024;

template <class W, class T>
void combine(W* acc, const T* row, int64_t count, ReduceOp op) {
  if (op == ReduceOp::min || op == ReduceOp::max) {
    for (int64_t i = 0; i < count; ++i) {
      const W value = widen(row[i]);
      if ((op == ReduceOp::min ? value < acc[i] : value > acc[i]) || is_nan(value)) acc[i] = value;
    }
  } else {
    for (int64_t i = 0; i < count; ++i) acc[i] += widen(row[i]);
  }
}

template <class T>
void reduce_block(T* result, std::span<const void* const> rows, int64_t start, int64_t count, ReduceOp op) {
  const auto row = [&](size_t index) { return static_cast<const T*>(rows[index]) + start; };
  std::array<Wide<T>, kBlock> acc;
  std::transform(row(0), row(0) + count, acc.begin(), [](T value) { return widen(value); });
  for (size_t index = 1; index < rows.size(); ++index) combine(acc.data(), row(index), count, op);
  if (op == ReduceOp::mean) {
    for (int64_t i = 0; i < count; ++i) acc[i] /= static_cast<Wide<T>>(rows.size());
  }
  for (int64_t i = 0; i < count; ++i) result[start + i] = convert<T>(acc[i]);
}

}  // namespace

void reduce_rows(void* result, std::span<const void* const> rows, int64_t length, DType dtype, ReduceOp op) {
  visit_number(dtype == boolean ? u8 : dtype, [&]<class T>() {
    cpu::parallel_for_each((length + kBlock - 1) / kBlock, kBlock, [=](int64_t block) {
      const int64_t start = block * kBlock;
      reduce_block(static_cast<T*>(result), rows, start, std::min(kBlock, length - start), op);
    });
  });
}

}  // namespace backreel::detail::mpi

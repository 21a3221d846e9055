#pragma once

#include <backreel/distributed.h>

#include <span>

namespace backreel::detail::mpi {

// Reduces the rows in order, in the accumulator type, and rounds once. The result may be one of the rows.
void reduce_rows(void* result, std::span<const void* const> rows, int64_t length, DType dtype, ReduceOp op);

}  // namespace backreel::detail::mpi

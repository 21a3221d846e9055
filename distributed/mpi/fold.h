#pragma once

#include <backreel/distributed.h>

#include <span>

namespace backreel::detail::mpi {

// Combines the rows in their order, in the wide type, and rounds once. The result may be one of the rows.
void fold(void* result, std::span<const void* const> rows, int64_t length, DType dtype, ReduceOp op);

}  // namespace backreel::detail::mpi

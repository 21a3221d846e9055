#pragma once

#include <backreel/tensor.h>

#include <optional>
#include <utility>

namespace backreel::detail {

// The positions of two tensors that have memory in common, in ascending order. Unlike may_overlap it is
// exact, so the columns of one matrix do not count. Elements are of 16 bits or more.
std::optional<std::pair<size_t, size_t>> find_shared_elements(const Tensors& tensors);

}  // namespace backreel::detail

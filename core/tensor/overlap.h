#pragma once

#include <backreel/tensor.h>

#include <optional>
#include <utility>
#include <vector>

// Which of many tensors share memory. It goes by address, since two storages may cover the same memory of a
// user's, and the host and the GPUs have one address space.
namespace backreel::detail {

// Tensors whose address ranges, each from its first element to its last, overlap to form one range.
struct MemoryGroup {
  uintptr_t begin, end;
  std::vector<size_t> positions;  // In order of address.
};

// Every tensor that is not empty is in one group.
std::vector<MemoryGroup> group_by_memory(const Tensors& tensors);

// The positions of two tensors that have memory in common, in ascending order. Unlike may_overlap it is
// exact, so the columns of one matrix do not count. Elements are of 16 bits or more.
std::optional<std::pair<size_t, size_t>> find_shared_elements(const Tensors& tensors);

inline uintptr_t address_of(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.raw_data()); }

}  // namespace backreel::detail

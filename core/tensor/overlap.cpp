#include "core/tensor/overlap.h"

#include <algorithm>
#include <map>

#include "core/tensor/layout.h"

namespace backreel::detail {
namespace {

constexpr size_t kUnitBytes = 2;

// Whether `holds` is true of the address of any unit of the elements from `address` on.
bool any_unit(const Tensor& tensor, uintptr_t address, const auto& holds, int axis = 0) {
  const size_t bytes = element_size(tensor.dtype());
  const bool is_element = axis == tensor.dim();
  const size_t count = is_element ? bytes / kUnitBytes : tensor.shape()[axis];
  const size_t step = is_element ? kUnitBytes : bytes * tensor.strides()[axis];
  for (size_t i = 0; i < count; ++i, address += step) {
    if (is_element ? holds(address) : any_unit(tensor, address, holds, axis + 1)) return true;
  }
  return false;
}

// Marks the elements of one tensor after another. None repeats its own.
std::optional<std::pair<size_t, size_t>> find_in(const MemoryGroup& group, const Tensors& tensors) {
  const auto any_unit_of = [&](size_t position, const auto& holds) {
    return any_unit(tensors[position], address_of(tensors[position]), holds);
  };
  std::vector<bool> taken((group.end - group.begin) / kUnitBytes);
  uintptr_t last = 0;
  const auto was_taken = [&](uintptr_t address) {
    last = address;
    auto mark = taken[(address - group.begin) / kUnitBytes];
    mark.flip();
    return !mark;
  };
  for (const size_t position : group.positions) {
    if (!any_unit_of(position, was_taken)) continue;
    const auto owns_it = [&](size_t other) {
      return any_unit_of(other, [last](uintptr_t unit) { return unit == last; });
    };
    return std::minmax(*std::ranges::find_if(group.positions, owns_it), position);
  }
  return std::nullopt;
}

}  // namespace

std::vector<MemoryGroup> group_by_memory(const Tensors& tensors) {
  std::multimap<uintptr_t, size_t> by_address;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].numel() > 0) by_address.emplace(address_of(tensors[i]), i);
  }
  std::vector<MemoryGroup> groups;
  for (const auto& [begin, position] : by_address) {
    if (groups.empty() || begin >= groups.back().end) groups.push_back({begin, begin, {}});
    const Tensor& tensor = tensors[position];
    const size_t bytes = elements_spanned(tensor.shape(), tensor.strides()) * element_size(tensor.dtype());
    groups.back().end = std::max(groups.back().end, begin + bytes);
    groups.back().positions.push_back(position);
  }
  return groups;
}

std::optional<std::pair<size_t, size_t>> find_shared_elements(const Tensors& tensors) {
  for (const MemoryGroup& group : group_by_memory(tensors)) {
    if (group.positions.size() == 1) continue;
    if (const auto shared = find_in(group, tensors)) return shared;
  }
  return std::nullopt;
}

}  // namespace backreel::detail

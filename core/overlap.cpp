#include "overlap.h"

#include <algorithm>
#include <span>
#include <vector>

#include "layout.h"

namespace backreel::detail {
namespace {

constexpr size_t kUnit = 2;

// From a tensor's first element to its last, in units.
struct Extent {
  uintptr_t begin, end;
  size_t position;
};

// Whether `holds` is true of any unit of the tensor's elements, the first of which is at `unit`.
bool any_unit(const Tensor& tensor, uintptr_t unit, const auto& holds, int axis = 0) {
  const size_t units = element_size(tensor.dtype()) / kUnit;
  const bool is_element = axis == tensor.dim();
  const size_t count = is_element ? units : tensor.shape()[axis];
  for (size_t i = 0; i < count; ++i) {
    if (is_element ? holds(unit + i)
                   : any_unit(tensor, unit + (i * units * tensor.strides()[axis]), holds, axis + 1)) {
      return true;
    }
  }
  return false;
}

// Marks the elements of tensors whose extents meet, one tensor after another.
std::optional<std::pair<size_t, size_t>> find_among(const Tensors& tensors, std::span<const Extent> extents,
                                                    uintptr_t end) {
  std::vector<bool> taken(end - extents[0].begin);
  for (const Extent& extent : extents) {
    const Tensor& tensor = tensors[extent.position];
    uintptr_t clash = 0;
    const auto is_taken = [&](uintptr_t unit) -> bool { return taken[(clash = unit) - extents[0].begin]; };
    if (!any_unit(tensor, extent.begin, is_taken)) {
      any_unit(tensor, extent.begin,
               [&](uintptr_t unit) { return !(taken[unit - extents[0].begin] = true); });
      continue;
    }
    const auto owner = std::ranges::find_if(extents, [&](const Extent& other) {
      return any_unit(tensors[other.position], other.begin,
                      [clash](uintptr_t unit) { return unit == clash; });
    });
    return std::minmax(owner->position, extent.position);
  }
  return std::nullopt;
}

}  // namespace

// The host and the GPUs share one address space.
std::optional<std::pair<size_t, size_t>> find_shared_elements(const Tensors& tensors) {
  std::vector<Extent> extents;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    const uintptr_t begin = reinterpret_cast<uintptr_t>(tensor.raw_data()) / kUnit;
    const size_t units =
        elements_spanned(tensor.shape(), tensor.strides()) * element_size(tensor.dtype()) / kUnit;
    if (units > 0) extents.push_back({begin, begin + units, i});
  }
  std::ranges::sort(extents, {}, &Extent::begin);
  for (auto first = extents.begin(), last = first; first != extents.end(); first = last) {
    uintptr_t end = first->end;
    for (++last; last != extents.end() && last->begin < end; ++last) end = std::max(end, last->end);
    if (last - first == 1) continue;
    if (const auto shared = find_among(tensors, {first, last}, end)) return shared;
  }
  return std::nullopt;
}

}  // namespace backreel::detail

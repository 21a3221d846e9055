#include "autograd/partitions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/tensor/copy.h"
#include "core/tensor/layout.h"

namespace backreel::detail {
namespace {

// A part's elements, if they are the same run of columns in every row of the base, seen as a matrix.
struct Columns {
  int64_t first, count;
  int64_t row_width;  // 0 if they are not.
  uint64_t sequence;
};

bool is_part(const Record& record) { return record.view_info && record.view_info->is_part; }

Columns columns_of(const Record& part) {
  const ViewInfo& view = *part.view_info;
  const Shape& shape = part.outputs[0].shape;
  // The length of the progression that axes form from this stride up.
  const auto length_from = [&](int64_t stride) {
    int64_t length = 1;
    for (size_t round = 0; round < shape.size(); ++round) {
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (view.strides[axis] == stride * length) length *= shape[axis];
      }
    }
    return length;
  };
  const int64_t elements = element_count(shape);
  if (elements == 0) return {};
  const int64_t count = length_from(1);
  const int64_t rows = elements / count;
  const int64_t total = element_count(signature_at(view.base).shape);
  const bool is_regular = total % rows == 0 && length_from(total / rows) == rows;
  return {view.offset, count, is_regular ? total / rows : 0, part.sequence};
}

bool cover_each_element_once(std::vector<Columns>& parts) {
  std::ranges::sort(parts, {}, &Columns::first);
  int64_t end = 0;
  for (const Columns& part : parts) {
    if (part.first != end || part.row_width != parts[0].row_width) return false;
    end += part.count;
  }
  return end > 0 && end == parts[0].row_width;
}

}  // namespace

Partitions::Partitions(const Records& records) {
  const auto key = [](const Edge& edge) { return std::pair(edge.record->sequence, edge.output); };
  std::map<std::pair<uint64_t, size_t>, std::vector<Columns>> by_base;
  for (const auto& record : records) {
    if (is_part(*record)) by_base[key(record->inputs[0])].push_back(columns_of(*record));
  }
  if (by_base.empty()) return;
  for (const auto& record : records) {
    if (is_part(*record)) continue;
    for (const Edge& edge : record->inputs) {
      if (edge.record) by_base.erase(key(edge));
    }
  }
  for (auto& [base, parts] : by_base) {
    if (!cover_each_element_once(parts)) continue;
    for (const Columns& part : parts) parts_[part.sequence] = {.whole = wholes_.size()};
    wholes_.push_back({.parts_left = parts.size()});
  }
}

Tensor Partitions::place_of(const Record& part) {
  const ViewInfo& view = *part.view_info;
  const Signature& base = signature_at(view.base);
  Tensor& whole = wholes_[parts_.at(part.sequence).whole].grad;
  if (!whole.defined()) whole = allocate(base.shape, grad_dtype_at(view.base), base.device);
  return view_of(whole, part.outputs[0].shape, view.strides, view.offset);
}

Tensor Partitions::lend(const Record& record) {
  if (!has(record) || std::exchange(parts_.at(record.sequence).is_lent, true)) return {};
  const ViewInfo& view = *record.view_info;
  const DType dtype = record.outputs[0].dtype;
  const size_t rank = view.strides.size();
  if (dtype != grad_dtype_at(view.base) || rank == 0 || view.strides[rank - 1] != 1) return {};
  auto offsets = static_cast<size_t>(view.offset);
  for (size_t axis = 0; axis + 1 < rank; ++axis) offsets |= static_cast<size_t>(view.strides[axis]);
  return offsets * element_size(dtype) % 16 == 0 ? place_of(record) : Tensor{};
}

Tensor Partitions::add(const Record& part, const Tensor& grad) {
  const Tensor place = place_of(part);
  if (!grad.defined()) {
    fill(place, 0);
  } else if (TensorImpl::of(grad).storage != TensorImpl::of(place).storage) {  // Else it is what was lent.
    copy_into(place, grad);
  }
  Whole& whole = wholes_[parts_.at(part.sequence).whole];
  whole.has_term |= grad.defined();
  if (--whole.parts_left > 0) return {};
  const Tensor complete = std::move(whole.grad);
  return whole.has_term ? complete : Tensor{};
}

}  // namespace backreel::detail

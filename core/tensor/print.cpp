#include <backreel/tensor.h>

#include <algorithm>
#include <iomanip>
#include <ostream>

#include "core/runtime/capture.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"

namespace backreel {
namespace {

using namespace detail;

constexpr int64_t kMaxShownWhole = 1000;
constexpr int64_t kShownAtEachEnd = 3;

// Leaves only the ends of each long axis, so that printing reads little from the device.
Tensor ends_of(const Tensor& tensor) {
  std::vector<std::pair<Tensor, Tensor>> corners;
  Shape shown = tensor.shape();
  for (int axis = 0; axis < tensor.dim(); ++axis) shown[axis] = std::min(shown[axis], 2 * kShownAtEachEnd);
  Tensor result = allocate_like(tensor, shown);
  corners.emplace_back(result, tensor);
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    if (shown[axis] == tensor.size(axis)) continue;
    std::vector<std::pair<Tensor, Tensor>> halves;
    for (const auto& [to, from] : corners) {
      halves.emplace_back(narrow(to, axis, 0, kShownAtEachEnd), narrow(from, axis, 0, kShownAtEachEnd));
      halves.emplace_back(narrow(to, axis, kShownAtEachEnd, kShownAtEachEnd),
                          narrow(from, axis, from.size(axis) - kShownAtEachEnd, kShownAtEachEnd));
    }
    corners = std::move(halves);
  }
  for (const auto& [to, from] : corners) copy_into(to, from);
  return result;
}

std::vector<std::string> cells_of(const Tensor& tensor, int precision) {
  std::vector<std::string> cells;
  if (is_floating_point(tensor.dtype())) {
    for (const double value : tensor.to_vector<double>()) {
      cells.push_back(message(std::setprecision(precision), value));
    }
  } else {
    for (const int64_t value : tensor.to_vector<int64_t>()) {
      cells.push_back(tensor.dtype() == boolean ? message(std::boolalpha, value != 0) : message(value));
    }
  }
  return cells;
}

class NestedList {
 public:
  NestedList(const Tensor& whole, const Tensor& shown, int precision)
      : whole_(whole.shape()), shown_(shown.shape()), cells_(cells_of(shown, precision)) {
    for (const std::string& cell : cells_) width_ = std::max(width_, cell.size());
  }

  std::string text(size_t axis = 0) {
    if (axis == shown_.size()) {
      const std::string& cell = cells_[next_cell_++];
      return std::string(width_ - cell.size(), ' ') + cell;
    }
    const size_t line_breaks = shown_.size() - 1 - axis;
    const std::string separator =
        line_breaks == 0 ? ", " : "," + std::string(line_breaks, '\n') + std::string(axis + 1, ' ');
    std::string list = "[";
    for (int64_t i = 0; i < shown_[axis]; ++i) {
      if (i > 0) list += separator;
      if (i == kShownAtEachEnd && shown_[axis] < whole_[axis]) list += "..." + separator;
      list += text(axis + 1);
    }
    return list + "]";
  }

 private:
  Shape whole_, shown_;
  std::vector<std::string> cells_;
  size_t width_ = 0;
  size_t next_cell_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  std::string text = message(about(tensor), tensor.requires_grad() ? " requires_grad" : "");
  if (!tensor.defined()) return out << text;
  if (tensor.numel() == 0) return out << text + " []";
  refuse_waiting_in_capture("printing a tensor", tensor.device());
  const Tensor shown = tensor.numel() > kMaxShownWhole ? ends_of(tensor) : tensor;
  text += tensor.dim() > 1 ? '\n' : ' ';
  return out << text + NestedList(tensor, shown, static_cast<int>(out.precision())).text();
}

}  // namespace backreel

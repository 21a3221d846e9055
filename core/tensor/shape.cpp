#include <backreel/shape.h>

#include <ostream>

#include "core/tensor/checks.h"
#include "core/tensor/layout.h"

namespace backreel {
namespace {

constexpr detail::Checks check("Shape");

}  // namespace

Shape::Shape(std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes) push_back(size);
}

Shape::Shape(const std::vector<int64_t>& sizes) {
  for (const int64_t size : sizes) push_back(size);
}

void Shape::push_back(int64_t size) {
  check.that(rank_ < kMaxRank, "a tensor has at most ", kMaxRank, " axes, but one more follows ", *this);
  sizes_[rank_++] = size;
}

void Shape::throw_no_such_axis(size_t axis) const {
  check.fail(*this, " has no axis ", static_cast<int64_t>(axis));
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << detail::format_shape({shape.begin(), shape.end()});
}

}  // namespace backreel

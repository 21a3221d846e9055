#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <vector>

namespace backreel {

/// The sizes or strides of a tensor, stored inline.
class Shape {
 public:
  /// The maximum number of axes.
  static constexpr std::size_t kMaxRank = 8;

  /// A scalar's shape.
  Shape() = default;
  /// @{ Throws for more than #kMaxRank entries.
  Shape(std::initializer_list<std::int64_t> sizes);
  Shape(const std::vector<std::int64_t>& sizes);
  /// @}

  std::size_t size() const { return rank_; }  ///< The number of axes.
  bool empty() const { return rank_ == 0; }   ///< True for a scalar's shape.
  /// @{ One axis's entry. Throws past the last axis.
  std::int64_t operator[](std::size_t axis) const { return sizes_[checked(axis)]; }
  std::int64_t& operator[](std::size_t axis) { return sizes_[checked(axis)]; }
  /// @}
  const std::int64_t* begin() const { return sizes_.data(); }        ///< The outermost entry.
  const std::int64_t* end() const { return sizes_.data() + rank_; }  ///< Past the innermost.
  /// Adds a last axis.
  void push_back(std::int64_t size);

  /// Compares ranks and entries, with no broadcasting.
  bool operator==(const Shape& other) const {
    if (rank_ != other.rank_) return false;
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      if (sizes_[axis] != other.sizes_[axis]) return false;
    }
    return true;
  }

 private:
  std::size_t checked(std::size_t axis) const {
    if (axis >= rank_) throw_no_such_axis(axis);
    return axis;
  }
  [[noreturn]] void throw_no_such_axis(std::size_t axis) const;

  std::array<std::int64_t, kMaxRank> sizes_{};
  std::size_t rank_ = 0;
};

/// Prints as "[2,3]".
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace backreel

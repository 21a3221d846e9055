#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

namespace backreel::detail {

// An array that is sized when it is made, and needs no allocation for up to `Inline` elements.
template <class T, size_t Inline>
class SmallArray {
 public:
  SmallArray() = default;
  explicit SmallArray(size_t size) : size_(size), spilled_(size > Inline ? new T[size]() : nullptr) {}
  SmallArray(SmallArray&& other) noexcept
      : size_(std::exchange(other.size_, 0)),
        spilled_(std::move(other.spilled_)),
        inline_(std::move(other.inline_)) {}

  void clear() {
    size_ = 0;
    spilled_.reset();
    for (T& element : inline_) element = {};
  }

  size_t size() const { return size_; }
  const T* begin() const { return spilled_ ? spilled_.get() : inline_.data(); }
  const T* end() const { return begin() + size_; }
  const T& operator[](size_t index) const { return begin()[index]; }
  T& operator[](size_t index) { return spilled_ ? spilled_[index] : inline_[index]; }

 private:
  size_t size_ = 0;
  std::unique_ptr<T[]> spilled_;  // NOLINT(modernize-avoid-c-arrays)
  std::array<T, Inline> inline_{};
};

}  // namespace backreel::detail

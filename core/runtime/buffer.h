#pragma once

#include <cstddef>
#include <memory>

namespace backreel::detail {

class CachingAllocator;

// A size class lets a freed block serve other shapes, but pads it. What is large and stays, such as weights
// from a file, is better off with an exact block, which is not cached.
enum class Fit { size_class, exact };

struct Block {
  enum class Kind { cached, uncached, borrowed };

  void* data = nullptr;
  size_t bytes = 0;
  Kind kind = Kind::uncached;
  size_t spare_bytes = 0;  // Past `bytes`, in a block of a larger class.
};

// Owns one block. One from the allocator is aligned to at least 64 bytes, or is null if it is empty.
class Buffer {
 public:
  Buffer(CachingAllocator& allocator, size_t bytes, Fit fit = Fit::size_class);
  // In `memory`, which outlives it. The allocator only counts the bytes.
  Buffer(CachingAllocator& allocator, size_t bytes, void* memory);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  template <class T = void>
  T* data() const {
    return static_cast<T*>(block_.data);
  }

 private:
  CachingAllocator& allocator_;
  Block block_;
  std::shared_ptr<void> lent_;  // By another framework, to a Guest.
};

}  // namespace backreel::detail

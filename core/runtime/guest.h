#pragma once

#include <backreel/framework.h>

#include <memory>
#include <vector>

namespace backreel::detail {

class CachingAllocator;
struct Storage;

// One call of run_in_framework: its thread is a guest on another framework's stream, and in its memory.
class Guest {
 public:
  Guest(const Framework& framework, const Tensors& outputs);

  static constinit inline thread_local Guest* of_this_thread = nullptr;
  // This thread's, if it is on the device that has this allocator.
  static Guest* on(const CachingAllocator& allocator) {
    return of_this_thread != nullptr && &of_this_thread->allocator_ == &allocator ? of_this_thread : nullptr;
  }

  CUstream_st* stream() const { return framework_.stream; }
  // Null if the framework lends none.
  std::shared_ptr<void> take(size_t bytes);
  // The memory of an output that is free and can hold this tensor, or null. A result that is allocated here
  // needs no copy.
  std::shared_ptr<Storage> offer(const Shape& shape, DType dtype, Device device);
  void withdraw_offers() { offers_.clear(); }

  std::shared_ptr<void> counters;  // For the GPU's runtime.

 private:
  struct Offer {
    Tensor output;
    Shape dense_shape;  // With the axes in the order of their strides.
    std::weak_ptr<Storage> taker;
  };

  std::shared_ptr<void> allocate(size_t bytes);

  const Framework& framework_;
  CachingAllocator& allocator_;
  std::vector<Offer> offers_;
  std::shared_ptr<void> arena_;
  size_t arena_used_ = 0;
};

}  // namespace backreel::detail

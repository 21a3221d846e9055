#pragma once

#include <atomic>
#include <functional>
#include <new>

#include "core/runtime/allocator.h"
#include "core/util/override.h"
#include "tests/support/host_heap.h"
#include "tests/support/testing.h"

namespace backreel::testing {

// Injects allocation failures, on all threads.
class AllocationFailure {
 public:
  // Blocks for tensors and kernels' scratch on any device, or what operator new gives.
  enum class Of { blocks, heap };
  // A single failure exposes code that swallows it. A lasting one exposes clean-up code that allocates.
  enum class Lasts { one_allocation, to_the_end };
  // The library may do without memory that would only have saved time.
  enum class Outcome { thrown, absorbed, never_reached };

  AllocationFailure(Of of, Lasts lasts) : of_(of), lasts_(lasts) {}

  // Makes the call with only its first `granted` allocations sure to succeed. Other exceptions propagate.
  Outcome inject(int64_t granted, const std::function<void()>& call) const {
    left = granted;
    current = this;
    const bool has_thrown =
        of_ == Of::blocks ? throws<OutOfMemory>(detail::before_each_block, refuse_block, call)
                          : throws<std::bad_alloc>(host_heap::before_each_allocation, refuse_on_host, call);
    if (has_thrown) return Outcome::thrown;
    return left < 0 ? Outcome::absorbed : Outcome::never_reached;
  }

 private:
  template <class Exception>
  static bool throws(void (*&hook)(), void (*refuse)(), const std::function<void()>& call) try {
    const detail::Override hooked(hook, refuse);
    call();
    return false;
  } catch (const Exception&) {
    return true;
  }

  static bool is_due() {
    const int64_t before = left--;
    return before == 0 || (before < 0 && current->lasts_ == Lasts::to_the_end);
  }
  static void refuse_block() {
    if (is_due()) throw OutOfMemory("allocate: refused by the test");
  }
  static void refuse_on_host() {
    if (is_due()) throw std::bad_alloc();
  }

  static constinit inline std::atomic<int64_t> left = 0;
  static constinit inline const AllocationFailure* current = nullptr;

  Of of_;
  Lasts lasts_;
};

}  // namespace backreel::testing

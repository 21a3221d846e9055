#pragma once

#include <backreel/tensor.h>

#include <memory>
#include <string_view>
#include <utility>

#include "core/util/override.h"

namespace backreel::detail {

struct Storage;

// While one lives, it is notified of what its thread does with tensors, and may throw to refuse it.
// Observers nest as scopes do, and all are notified, the innermost first.
class StorageObserver {
 public:
  StorageObserver(const StorageObserver&) = delete;
  StorageObserver& operator=(const StorageObserver&) = delete;

  virtual void made(const std::shared_ptr<Storage>& /*storage*/) {}
  // Its pointer is being taken, to read or to write. This must not take the pointer in turn.
  virtual void used(const Tensor& /*tensor*/) {}
  // It is about to be written to in place.
  virtual void written(const Tensor& /*tensor*/) {}
  // What happens next may depend on its requires_grad(), which this must not call in turn.
  virtual void asked_if_tracked(const Tensor& /*tensor*/) {}
  // An op's name, or an argument other than a tensor or a shape. Each op reports all that it depends on.
  virtual void given(const std::string_view& /*bytes*/) {}

  // Calls `event`, one of those above, on each observer of this thread.
  template <class Subject>
  static void notify(void (StorageObserver::*event)(const Subject&), const Subject& subject) {
    if (innermost != nullptr) [[unlikely]] {
      notify_each(event, subject);
    }
  }

  // While the result lives, none is notified.
  [[nodiscard]] static Override<StorageObserver*> pause() { return {innermost, nullptr}; }

 protected:
  StorageObserver() : outer_(std::exchange(innermost, this)) {}
  ~StorageObserver() { innermost = outer_; }

 private:
  // Out of line, so that the smallest calls need not save registers for it.
  template <class Subject>
  [[gnu::noinline]] static void notify_each(void (StorageObserver::*event)(const Subject&),
                                            const Subject& subject) {
    // NOLINTNEXTLINE(misc-const-correctness): it overlooks the call through a pointer to a member.
    for (StorageObserver* observer = innermost; observer != nullptr; observer = observer->outer_) {
      (observer->*event)(subject);
    }
  }

  static constinit inline thread_local StorageObserver* innermost = nullptr;
  StorageObserver* outer_;
};

// Reports an op's scalar arguments to `given`. Each must have no padding.
template <class... Numbers>
void notify_scalars(const Numbers&... numbers) {
  (StorageObserver::notify(&StorageObserver::given,
                           std::string_view(reinterpret_cast<const char*>(&numbers), sizeof(numbers))),
   ...);
}

}  // namespace backreel::detail

#pragma once

#include <backreel/memory.h>

namespace backreel::testing {

// Turns the debug mode on or off until the end of a scope.
class MemoryDebug {
 public:
  explicit MemoryDebug(bool on) { set_memory_debug(on); }
  MemoryDebug(const MemoryDebug&) = delete;
  MemoryDebug& operator=(const MemoryDebug&) = delete;
  ~MemoryDebug() { set_memory_debug(was_on_); }

 private:
  bool was_on_ = memory_debug();
};

}  // namespace backreel::testing

#pragma once

#include <initializer_list>
#include <sstream>
#include <string>

namespace backreel::detail {

// Refers to anything that prints. With its type erased, all messages share one function, where an
// instantiation for each would take a sixth of the library.
class Part {
 public:
  Part(const char* text) : value_(text) {}
  template <class T>
  Part(const T& value)
      : value_(static_cast<const void*>(&value)),
        print_([](std::ostream& out, const void* erased) { out << *static_cast<const T*>(erased); }) {}
  // For std::fixed and its like.
  using Manipulator = std::ios_base&(std::ios_base&);
  Part(Manipulator& manipulator);

  void print(std::ostream& out) const;

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*) = nullptr;  // Null for text.
};

// Numbers print the same whatever locale the program has set.
std::string join(std::initializer_list<Part> parts);

template <class... Parts>
[[gnu::always_inline]] inline std::string message(const Parts&... parts) {
  return join({parts...});
}

}  // namespace backreel::detail

#include "core/util/message.h"

#include <locale>

namespace backreel::detail {

Part::Part(Manipulator& manipulator)
    : value_(reinterpret_cast<const void*>(&manipulator)), print_([](std::ostream& out, const void* erased) {
        out << reinterpret_cast<Manipulator*>(const_cast<void*>(erased));
      }) {}

void Part::print(std::ostream& out) const {
  if (print_ != nullptr) return print_(out, value_);
  out << static_cast<const char*>(value_);
}

std::string join(std::initializer_list<Part> parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  stream.exceptions(std::ios::badbit);  // Or it would swallow a bad_alloc, and cut its text short.
  for (const Part& part : parts) part.print(stream);
  return stream.str();
}

}  // namespace backreel::detail

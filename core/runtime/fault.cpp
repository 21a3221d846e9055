#include "core/kernels/fault.h"

#include <backreel/error.h>

namespace backreel::detail {

std::string fault_message(const Fault& fault) {
  std::string message = std::string(fault.op) + ": " + fault.pattern;
  for (const int64_t value : fault.values) {
    const size_t gap = message.find("{}");
    if (gap != std::string::npos) message.replace(gap, 2, std::to_string(value));
  }
  return message;
}

void throw_fault(const Fault& fault) { throw Error(fault_message(fault)); }

}  // namespace backreel::detail

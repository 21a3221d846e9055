#include <stdexcept>

#include "bench/harness/machines/machine.h"

namespace bench {

std::unique_ptr<Machine> gpu_machine(br::Device) { throw std::logic_error("this build has no GPU backend"); }

}  // namespace bench

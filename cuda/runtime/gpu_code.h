#pragma once

#include <string>
#include <string_view>

#include "core/kernels/host_device.h"
#include "core/util/message.h"

// Which of the build's code a GPU runs. An architecture is a compute capability, as 90 for 9.0.
namespace backreel::detail::gpu {

// The architecture that the portable kernels which this GPU runs were compiled for. Throws if there are none.
// The GPU must be current.
int architecture_of_code_for(Gpu device);

inline std::string why_no_code(Gpu device, int architecture, std::string_view built_for) {
  const std::string gpu =
      message("cuda:", device.index, " has compute capability ", architecture / 10, '.', architecture % 10);
  if (architecture < 80) return gpu + ", but backreel needs 8.0 or later. Use the CPU, or another GPU";
  return message(gpu, ", but this build has no code that its driver can run: it was built for ", built_for,
                 ". Build it again with -DCMAKE_CUDA_ARCHITECTURES=", architecture);
}

}  // namespace backreel::detail::gpu

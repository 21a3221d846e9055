#include "cuda/gemm/copy_lines.h"

#include "cuda/primitives/launch.cuh"

namespace backreel::detail::gpu {

void CopyLines::run(Gpu device) const { launch_for_each(device, threads(), *this); }

}  // namespace backreel::detail::gpu

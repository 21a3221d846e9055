#include "copy_kernel.h"
#include "map.cuh"

namespace backreel::detail {

template void MapKernel<Cast>::run(Gpu) const;

}  // namespace backreel::detail

#include "core/kernels/copy.h"
#include "cuda/primitives/map.cuh"

namespace backreel::detail {

template void MapParams<Cast>::run(Gpu) const;

}  // namespace backreel::detail

#include "map.cuh"
#include "unary_kernel.h"

namespace backreel::detail {

template void MapKernel<UnaryValue>::run(Gpu) const;
template void MapKernel<UnaryGradient>::run(Gpu) const;

}  // namespace backreel::detail

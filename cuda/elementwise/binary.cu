#include "core/kernels/copy.h"
#include "cuda/primitives/map.cuh"
#include "ops/elementwise/binary_params.h"

namespace backreel::detail {

template void MapParams<AddFloats>::run(Gpu) const;
template void MapParams<UpdateWideSum>::run(Gpu) const;
template void MapParams<Arithmetic>::run(Gpu) const;
template void MapParams<ScaleGradient>::run(Gpu) const;
template void MapParams<AddScaledGradient>::run(Gpu) const;
template void MapParams<Compare>::run(Gpu) const;
template void MapParams<Where>::run(Gpu) const;

}  // namespace backreel::detail

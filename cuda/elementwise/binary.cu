#include "binary_kernel.h"
#include "copy_kernel.h"
#include "map.cuh"

namespace backreel::detail {

template void MapKernel<AddFloats>::run(Gpu) const;
template void MapKernel<UpdateWideSum>::run(Gpu) const;
template void MapKernel<Arithmetic>::run(Gpu) const;
template void MapKernel<ScaleGradient>::run(Gpu) const;
template void MapKernel<AddScaledGradient>::run(Gpu) const;
template void MapKernel<Compare>::run(Gpu) const;
template void MapKernel<Where>::run(Gpu) const;

}  // namespace backreel::detail

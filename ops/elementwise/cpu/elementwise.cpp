#include "binary_kernel.h"
#include "cpu/map.h"
#include "unary_kernel.h"

namespace backreel::detail {

template void MapKernel<UnaryValue>::run(Cpu) const;
template void MapKernel<UnaryGradient>::run(Cpu) const;
template void MapKernel<Arithmetic>::run(Cpu) const;
template void MapKernel<ScaleGradient>::run(Cpu) const;
template void MapKernel<AddScaledGradient>::run(Cpu) const;
template void MapKernel<Compare>::run(Cpu) const;
template void MapKernel<Where>::run(Cpu) const;

}  // namespace backreel::detail

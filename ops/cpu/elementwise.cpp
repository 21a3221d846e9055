#include "binary_kernel.h"
#include "cpu/map.h"
#include "optimizer_kernel.h"
#include "unary_kernel.h"

namespace backreel::detail {

template void MapKernel<UnaryValue>::run(Cpu) const;
template void MapKernel<UnaryGradient>::run(Cpu) const;
template void MapKernel<Arithmetic>::run(Cpu) const;
template void MapKernel<Compare>::run(Cpu) const;
template void MapKernel<Where>::run(Cpu) const;

template void ForEachKernel<Update<SgdRule>>::run(Cpu) const;
template void ForEachKernel<Update<AdamWRule>>::run(Cpu) const;

}  // namespace backreel::detail

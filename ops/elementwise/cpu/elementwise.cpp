#include "core/cpu/map.h"
#include "ops/common/cpu/rows.h"
#include "ops/elementwise/binary_params.h"
#include "ops/elementwise/multiply_params.h"
#include "ops/elementwise/unary_params.h"

namespace backreel::detail {

template void MapParams<UnaryValue>::run(Cpu) const;
template void MapParams<UnaryGradient>::run(Cpu) const;
template void MapParams<Arithmetic>::run(Cpu) const;
template void MapParams<ScaleGradient>::run(Cpu) const;
template void MapParams<AddScaledGradient>::run(Cpu) const;
template void MapParams<Compare>::run(Cpu) const;
template void MapParams<Where>::run(Cpu) const;

template void RowParams<MultiplyGradients>::run(Cpu) const;

}  // namespace backreel::detail

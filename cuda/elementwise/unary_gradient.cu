#include "cuda/primitives/map.cuh"
#include "ops/elementwise/unary_params.h"

namespace backreel::detail {

template void MapParams<UnaryGradient>::run(Gpu) const;

}  // namespace backreel::detail

#include "cuda/primitives/map.cuh"
#include "ops/elementwise/unary_params.h"

namespace backreel::detail {

template void MapParams<UnaryValue>::run(Gpu) const;

}  // namespace backreel::detail

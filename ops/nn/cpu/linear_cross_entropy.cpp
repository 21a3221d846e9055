#include "core/cpu/map.h"
#include "ops/nn/linear_cross_entropy_params.h"

namespace backreel::detail {

template void MapParams<ScaleAndRound>::run(Cpu) const;

}  // namespace backreel::detail

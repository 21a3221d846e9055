#include "cuda/primitives/map.cuh"
#include "ops/rwkv/rwkv7_params.h"

namespace backreel::detail {

template void ForEachParams<ZeroUnusedChunkStates>::run(Gpu) const;

}  // namespace backreel::detail

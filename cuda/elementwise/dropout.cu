#include "cuda/primitives/map.cuh"
#include "ops/elementwise/dropout_params.h"

namespace backreel::detail {

template void ForEachParams<Dropout>::run(Gpu) const;

}  // namespace backreel::detail

#include "cuda/primitives/rows.cuh"
#include "ops/elementwise/multiply_params.h"

namespace backreel::detail {

template void RowParams<MultiplyGradients>::run(Gpu) const;

}  // namespace backreel::detail

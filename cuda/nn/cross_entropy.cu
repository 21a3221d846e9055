#include "cuda/primitives/rows.cuh"
#include "ops/nn/cross_entropy_params.h"

namespace backreel::detail {

template void RowParams<CrossEntropy>::run(Gpu) const;
template void RowParams<CrossEntropyGradient>::run(Gpu) const;

}  // namespace backreel::detail

#include "cuda/primitives/rows.cuh"
#include "ops/reduce/norm_params.h"

namespace backreel::detail {

template void RowParams<Normalize>::run(Gpu) const;
template void RowParams<NormalizeGradient>::run(Gpu) const;

}  // namespace backreel::detail

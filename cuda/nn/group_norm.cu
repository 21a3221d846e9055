#include "cuda/primitives/rows.cuh"
#include "ops/nn/group_norm_params.h"

namespace backreel::detail {

template void RowParams<GroupNorm>::run(Gpu) const;
template void RowParams<GroupNormGradient>::run(Gpu) const;

}  // namespace backreel::detail

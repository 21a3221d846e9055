#include "cuda/primitives/rows.cuh"
#include "ops/nn/rms_norm_params.h"

namespace backreel::detail {

template void RowParams<RmsNorm>::run(Gpu) const;
template void RowParams<RmsNormGradient>::run(Gpu) const;

}  // namespace backreel::detail

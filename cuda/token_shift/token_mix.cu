#include "cuda/primitives/rows.cuh"
#include "ops/token_shift/token_mix_params.h"

namespace backreel::detail {

template void RowParams<TokenMix>::run(Gpu) const;
template void RowParams<TokenMixGradient>::run(Gpu) const;

}  // namespace backreel::detail

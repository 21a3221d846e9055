#include "cuda/primitives/rows.cuh"
#include "ops/token_shift/token_mix_params.h"

namespace backreel::detail {

template void RowParams<TokenMix<1>>::run(Gpu) const;
template void RowParams<TokenMix<kMaxMixes>>::run(Gpu) const;
template void RowParams<TokenMixGradient<1>>::run(Gpu) const;
template void RowParams<TokenMixGradient<kMaxMixes>>::run(Gpu) const;

}  // namespace backreel::detail

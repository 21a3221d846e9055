#include "ops/common/cpu/rows.h"
#include "ops/token_shift/token_mix_params.h"

namespace backreel::detail {

template void RowParams<TokenMix<1>>::run(Cpu) const;
template void RowParams<TokenMix<kMaxMixes>>::run(Cpu) const;
template void RowParams<TokenMixGradient<1>>::run(Cpu) const;
template void RowParams<TokenMixGradient<kMaxMixes>>::run(Cpu) const;

}  // namespace backreel::detail

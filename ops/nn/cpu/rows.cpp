#include "ops/common/cpu/rows.h"

#include "ops/nn/cross_entropy_params.h"
#include "ops/nn/group_norm_params.h"
#include "ops/nn/rms_norm_params.h"
#include "ops/nn/softmax_params.h"

namespace backreel::detail {

template void RowParams<CrossEntropy>::run(Cpu) const;
template void RowParams<CrossEntropyGradient>::run(Cpu) const;
template void RowParams<GroupNorm>::run(Cpu) const;
template void RowParams<GroupNormGradient>::run(Cpu) const;
template void RowParams<RmsNorm>::run(Cpu) const;
template void RowParams<RmsNormGradient>::run(Cpu) const;
template void RowParams<Softmax>::run(Cpu) const;
template void RowParams<SoftmaxGradient>::run(Cpu) const;

}  // namespace backreel::detail

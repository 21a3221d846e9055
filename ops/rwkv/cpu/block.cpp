#include "ops/common/cpu/rows.h"
#include "ops/rwkv/block_params.h"

namespace backreel::detail {

template void RowParams<BlockInputs>::run(Cpu) const;
template void RowParams<BlockInputsGradient>::run(Cpu) const;
template void RowParams<BlockOutput>::run(Cpu) const;
template void RowParams<BlockOutputGradient>::run(Cpu) const;

}  // namespace backreel::detail

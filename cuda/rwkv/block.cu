#include "cuda/primitives/rows.cuh"
#include "ops/rwkv/block_params.h"

namespace backreel::detail {

template void RowParams<BlockInputs>::run(Gpu) const;
template void RowParams<BlockInputsGradient>::run(Gpu) const;
template void RowParams<BlockOutput>::run(Gpu) const;
template void RowParams<BlockOutputGradient>::run(Gpu) const;

}  // namespace backreel::detail

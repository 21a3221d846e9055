#include "cuda/primitives/rows.cuh"
#include "ops/nn/softmax_params.h"

namespace backreel::detail {

template void RowParams<Softmax>::run(Gpu) const;
template void RowParams<SoftmaxGradient>::run(Gpu) const;

}  // namespace backreel::detail

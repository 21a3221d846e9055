#include "ops/common/cpu/rows.h"
#include "ops/reduce/norm_params.h"

namespace backreel::detail {

template void RowParams<Normalize>::run(Cpu) const;
template void RowParams<NormalizeGradient>::run(Cpu) const;

}  // namespace backreel::detail

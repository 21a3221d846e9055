#include "map.cuh"
#include "optimizer_kernel.h"

namespace backreel::detail {

template void ForEachKernel<Update<SgdRule>>::run(Gpu) const;
template void ForEachKernel<Update<AdamWRule>>::run(Gpu) const;

}  // namespace backreel::detail

#include "copy_kernel.h"
#include "map.cuh"
#include "random_kernel.h"
#include "range_check_kernel.h"
#include "sequence_kernel.h"

namespace backreel::detail {

template void MapKernel<Fill>::run(Gpu) const;
template void ForEachKernel<RangeCheck>::run(Gpu) const;
template void ForEachKernel<Arange>::run(Gpu) const;
template void ForEachKernel<Linspace>::run(Gpu) const;
template void ForEachKernel<Uniform>::run(Gpu) const;
template void ForEachKernel<Normal>::run(Gpu) const;
template void ForEachKernel<UniformIntegers>::run(Gpu) const;

}  // namespace backreel::detail

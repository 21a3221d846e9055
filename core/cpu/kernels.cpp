#include "copy_kernel.h"
#include "cpu/map.h"
#include "random_kernel.h"
#include "range_check_kernel.h"
#include "sequence_kernel.h"

namespace backreel::detail {

template void MapKernel<Cast>::run(Cpu) const;
template void MapKernel<Fill>::run(Cpu) const;
template void MapKernel<AddFloats>::run(Cpu) const;
template void MapKernel<UpdateWideSum>::run(Cpu) const;

template void ForEachKernel<RangeCheck>::run(Cpu) const;
template void ForEachKernel<Arange>::run(Cpu) const;
template void ForEachKernel<Linspace>::run(Cpu) const;
template void ForEachKernel<Uniform>::run(Cpu) const;
template void ForEachKernel<Normal>::run(Cpu) const;
template void ForEachKernel<UniformIntegers>::run(Cpu) const;

}  // namespace backreel::detail

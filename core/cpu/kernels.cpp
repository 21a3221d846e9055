#include "core/cpu/map.h"
#include "core/kernels/copy.h"
#include "core/kernels/random.h"
#include "core/kernels/range_check.h"
#include "core/kernels/sequence.h"

namespace backreel::detail {

template void MapParams<Cast>::run(Cpu) const;
template void MapParams<Fill>::run(Cpu) const;
template void MapParams<AddFloats>::run(Cpu) const;
template void MapParams<UpdateWideSum>::run(Cpu) const;

template void ForEachParams<RangeCheck>::run(Cpu) const;
template void ForEachParams<Arange>::run(Cpu) const;
template void ForEachParams<Linspace>::run(Cpu) const;
template void ForEachParams<Uniform>::run(Cpu) const;
template void ForEachParams<Normal>::run(Cpu) const;
template void ForEachParams<UniformIntegers>::run(Cpu) const;

}  // namespace backreel::detail

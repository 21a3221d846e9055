#include "core/kernels/copy.h"
#include "core/kernels/random.h"
#include "core/kernels/range_check.h"
#include "core/kernels/sequence.h"
#include "cuda/primitives/map.cuh"

namespace backreel::detail {

template void MapParams<Fill>::run(Gpu) const;
template void ForEachParams<RangeCheck>::run(Gpu) const;
template void ForEachParams<Arange>::run(Gpu) const;
template void ForEachParams<Linspace>::run(Gpu) const;
template void ForEachParams<Uniform>::run(Gpu) const;
template void ForEachParams<Normal>::run(Gpu) const;
template void ForEachParams<UniformIntegers>::run(Gpu) const;

}  // namespace backreel::detail

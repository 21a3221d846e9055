#include "core/cpu/map.h"
#include "ops/elementwise/dropout_params.h"

namespace backreel::detail {

template void ForEachParams<Dropout>::run(Cpu) const;

}  // namespace backreel::detail

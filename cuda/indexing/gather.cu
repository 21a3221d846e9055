#include "cuda/primitives/divisor.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/pack.cuh"
#include "ops/indexing/gather_params.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread moves one Unit of one run.
template <class Unit>
struct CopyRuns {
  GatherParams params;
  int64_t units_per_run;
  Divisor by_units_per_run;

  __device__ void operator()(int64_t i) const {
    const int64_t run = by_units_per_run.quotient(i);
    const int64_t source = i + ((params.picking.table_run(run) - run) * units_per_run);
    static_cast<Unit*>(params.picked)[i] = static_cast<const Unit*>(params.table)[source];
  }
};

}  // namespace

void GatherParams::run(Gpu device) const {
  const int64_t run_bytes = picking.run_length() * static_cast<int64_t>(element_size(dtype));
  const auto copy_as = [&]<class Unit>() {
    const int64_t units = run_bytes / static_cast<int64_t>(sizeof(Unit));
    launch_for_each(device, picking.runs() * units, CopyRuns<Unit>{*this, units, Divisor(units)});
  };
  if (run_bytes % kPackBytes == 0 && is_aligned(table) && is_aligned(picked)) {
    copy_as.operator()<uint4>();
  } else {
    visit_bits(dtype, copy_as);
  }
}

}  // namespace backreel::detail

#include "convert.h"
#include "gather_kernel.h"
#include "pack.cuh"
#include "sort.cuh"
#include "visit_dtype.h"

namespace backreel::detail {
namespace {

using namespace gpu;

// A thread moves one Unit of one run.
template <class Unit>
struct CopyRuns {
  GatherKernel kernel;
  int64_t units_per_run;

  __device__ void operator()(int64_t i) const {
    const int64_t run = i / units_per_run;
    const int64_t source = i + ((kernel.picking.table_run(run) - run) * units_per_run);
    static_cast<Unit*>(kernel.picked)[i] = static_cast<const Unit*>(kernel.table)[source];
  }
};

template <class T>
struct AddDistinctRuns {
  ScatterAddKernel kernel;

  __device__ void operator()(int64_t i) const {
    const int64_t length = kernel.picking.run_length();
    const int64_t destination = (kernel.picking.table_run(i / length) * length) + (i % length);
    static_cast<Wide<T>*>(kernel.table)[destination] += widen(static_cast<const T*>(kernel.picked)[i]);
  }
};

struct DestinationOfRun {
  Picking picking;

  __device__ int64_t operator()(int64_t run) const { return picking.table_run(run); }
};

// Of the runs that share a destination, the threads of the first add them all, a column each.
template <class T>
struct AddSortedRuns {
  ScatterAddKernel kernel;
  SortedItems runs;

  __device__ void operator()(int64_t i) const {
    const int64_t length = kernel.picking.run_length();
    const int64_t first = i / length;
    const int64_t column = i % length;
    const uint64_t destination = runs.keys[first];
    if (first > 0 && runs.keys[first - 1] == destination) return;

    const int64_t end = runs.count_below(destination + 1, first);
    const T* terms = static_cast<const T*>(kernel.picked) + column;
    Wide<T> total = 0;
#pragma unroll 16
    for (int64_t next = first; next < end; ++next) total += widen(terms[runs.items[next] * length]);
    static_cast<Wide<T>*>(kernel.table)[(destination * length) + column] = total;
  }
};

}  // namespace

void GatherKernel::run(Gpu device) const {
  const int64_t run_bytes = picking.run_length() * static_cast<int64_t>(element_size(dtype));
  const auto copy_as = [&]<class Unit>() {
    const int64_t units = run_bytes / static_cast<int64_t>(sizeof(Unit));
    launch_for_each(device, picking.runs() * units, CopyRuns<Unit>{*this, units});
  };
  if (run_bytes % kPackBytes == 0 && is_aligned(table) && is_aligned(picked)) {
    copy_as.operator()<uint4>();
  } else {
    visit_bits(dtype, copy_as);
  }
}

void ScatterAddKernel::run(Gpu device) const {
  const int64_t elements = picking.runs() * picking.run_length();
  visit_float(dtype, [&]<class T>() {
    if (distinct) return launch_for_each(device, elements, AddDistinctRuns<T>{*this});
    const int64_t table_runs = picking.runs() / picking.picks * picking.indices.limit;
    const StableSort by_destination(device, picking.runs(), table_runs, DestinationOfRun{picking});
    launch_for_each(device, elements, AddSortedRuns<T>{*this, by_destination.sorted()});
  });
}

}  // namespace backreel::detail

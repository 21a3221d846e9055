#pragma once

#include <cstdint>

#include "host_device.h"

namespace backreel::detail {

// For ops that reduce each row of a dense matrix and then use the result. `family.visit(body)` calls `body`
// with a function object, which each backend calls as function(team, row).
//
// A team is the threads that share a row: one on the CPU, a warp or a block on the GPU. It offers
//   for_each(f)        calls f(column) on this thread's share of the row;
//   sum(f) and max(f)  reduce f(column) over the whole row, for every thread. Sums are f64;
//   is_leader()        true in one thread.
template <class Family>
struct RowKernel {
  Family family;
  int64_t rows, width;

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

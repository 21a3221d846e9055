#pragma once

#include <cstdint>

#include "host_device.h"
#include "visit_dtype.h"

namespace backreel::detail {

// For ops that reduce each row of a dense matrix and then use the result. A family has a float `dtype`, and
// on_row<T>(team, row) for the element type T.
//
// A team is the threads that share a row: one on the CPU, a warp or a block on the GPU. It offers
//   for_each(f)        calls f(column) on this thread's share of the row;
//   sum(f) and max(f)  reduce f(column) over the whole row, for every thread. Sums are f64;
//   is_leader()        true in one thread.
template <class Family>
struct RowKernel {
  Family family;
  int64_t rows, width;

  template <class T>
  struct Function {
    Family family;

    template <class Team>
    BACKREEL_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
      family.template on_row<T>(team, row);
    }
  };

  // Calls `body` with the function for the family's dtype.
  void visit(const auto& body) const {
    visit_float(family.dtype, [&]<class T>() { body(Function<T>{family}); });
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

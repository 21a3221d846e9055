#pragma once

#include <backreel/tensor.h>

namespace backreel::detail {

// A leaf's gradient, summed over passes. In 16 bits a sum of two terms is rounded once, and from the third on
// it is kept in f32 and rounded when it is read. The tensors are dense. `dtype` is that of grad().
struct LeafGradient {
  Tensor shown = {};  // What grad() gives. A user may write to it.
  Tensor wide = {};
  bool has_two_terms = false;  // In `shown`, and in 16 bits.

  bool defined() const { return shown.defined() || wide.defined(); }
  // Whether the next term will be added in f32, although `dtype` has 16 bits.
  bool is_long_sum() const { return has_two_terms || wide.defined(); }

  // The term is of `dtype`, or is f32 or 16 bits where `dtype` is the other.
  void add(Tensor term, DType dtype);
  const Tensor& show(DType dtype);
  // Leaves all of a sum in `wide`, with whatever was written to `shown`.
  void widen();
  // The same elements under new handles.
  LeafGradient detach() const { return {shown.detach(), wide.detach(), has_two_terms}; }
};

}  // namespace backreel::detail

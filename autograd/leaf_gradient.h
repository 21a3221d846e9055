#pragma once

#include <backreel/tensor.h>

namespace backreel::detail {

// A leaf's gradient, accumulated over passes. In 16 bits a sum of two terms is rounded once; from the third
// term on it is kept in f32, and rounded when it is read. The tensors are dense. `dtype` is that of grad().
struct LeafGradient {
  Tensor visible = {};  // What grad() returns. A user may write to it.
  Tensor f32_sum = {};
  bool has_two_terms = false;  // `visible` is a 16-bit sum of two terms.

  bool defined() const { return visible.defined() || f32_sum.defined(); }
  // Whether the next term will be added in f32, although `dtype` has 16 bits.
  bool accumulates_in_f32() const { return has_two_terms || f32_sum.defined(); }

  // The term is of `dtype`, or is f32 or 16 bits where `dtype` is the other.
  void add(Tensor term, DType dtype);
  const Tensor& read(DType dtype);
  // Moves the whole gradient to `f32_sum`, with whatever a user wrote to `visible`.
  void widen();
  // The same elements under new handles.
  LeafGradient detach() const { return {visible.detach(), f32_sum.detach(), has_two_terms}; }
};

}  // namespace backreel::detail

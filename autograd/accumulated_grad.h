#pragma once

#include <backreel/autograd.h>

// For a backward function whose kernel can add to a gradient as it writes its own.
namespace backreel::detail {

// The dtype in which the running pass sums this input's gradient. A gradient may be returned in it.
DType accumulation_dtype(const BackwardContext& context, size_t input);

// These remove from the pass the gradient that later consumers have sent to the input, and the backward
// function must return it plus its own. They give an undefined tensor where there is none.

// Only a sum that is contiguous and of `dtype`, by default the input's, and that the pass keeps in that
// dtype.
Tensor take_accumulated_grad(const BackwardContext& context, size_t input);
Tensor take_accumulated_grad(const BackwardContext& context, size_t input, DType dtype);
// Any sum, made spare and of the sum's dtype. Adding to a part of it then costs no more than the part.
Tensor take_spare_accumulated_grad(const BackwardContext& context, size_t input);

// Whether the tensor can be written to, or kept, without anyone else seeing it or paying for it.
// A sum that is not spare must be left as it is.
bool is_spare(const Tensor& tensor);

// Where to write an elementwise function of a tensor that is not read again.
Tensor spare_or_new(const Tensor& tensor);

// The addend has the dtype of the other two, or 16 bits beside their f32. `out` may be either input.
void add_into(const Tensor& out, const Tensor& total, const Tensor& addend);

// Adds to a sum, which may be undefined, in the memory of either where that is spare. A first term is kept as
// it is, and later ones are added in `dtype`. Each has that dtype, or 16 bits beside f32.
void accumulate(Tensor& total, Tensor addend, DType dtype);

}  // namespace backreel::detail

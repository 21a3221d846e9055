#pragma once

#include <backreel/autograd.h>

// For a backward function whose kernel can add to a gradient as it writes its own.
namespace backreel::detail {

// Removes from the running pass the gradient that later consumers have sent to this input. The backward
// function must return it plus its own. The result is contiguous and of the input's dtype. It is
// undefined, and the pass keeps what it had, where there is no such sum.
Tensor take_sum_so_far(const BackwardContext& context, size_t input);

// Whether the tensor can be written to, or kept, without anyone else seeing it or paying for it.
// A sum that is not spare must be left as it is.
bool is_spare(const Tensor& tensor);

// Where to write an elementwise function of a tensor that is not read again.
Tensor spare_or_new(const Tensor& tensor);

// Adds to a sum, which may be undefined, in the memory of either where that is spare.
void accumulate(Tensor& total, Tensor addend);

}  // namespace backreel::detail

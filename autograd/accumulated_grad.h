#pragma once

#include <backreel/autograd.h>

// Lets a gradient rule fuse accumulation into its own kernel, and reuse a gradient's buffer.
namespace backreel::detail {

// The dtype in which the running pass accumulates this input's gradient. A rule may return a gradient in it.
DType accumulation_dtype(const BackwardContext& context, size_t input);

// These remove the input's accumulated gradient from the pass, and the rule must return it plus its own
// gradient. They return an undefined tensor where there is none.

// Takes it only if it is contiguous, and both has and accumulates in `dtype`, by default the input's.
Tensor take_accumulated_grad(const BackwardContext& context, size_t input);
Tensor take_accumulated_grad(const BackwardContext& context, size_t input, DType dtype);
// Always takes it, copied if need be to a reusable tensor of the accumulation dtype.
Tensor take_reusable_accumulated_grad(const BackwardContext& context, size_t input);

// Uninitialised memory for an input's gradient, which the rule must return as it is, for that input alone.
// It is dense and like `like`, or for a slice may be its place in the base's gradient. Then its last axis is
// contiguous, and each row is aligned to 16 bytes.
Tensor allocate_grad(const BackwardContext& context, size_t input, const Tensor& like);

// Whether the tensor is the sole owner of its buffer and fills it densely. Only then may it be overwritten.
bool is_reusable(const Tensor& tensor);

// The output for an elementwise function of a tensor that is not read again.
Tensor reuse_or_allocate(const Tensor& tensor);

// The same for a saved tensor, which is reused only if no other backward pass or replay will read it.
Tensor reuse_saved_or_allocate(const BackwardContext& context, size_t index);

// The addend has the dtype of the other two, or 16 bits beside their f32. `out` may be either input.
void add_into(const Tensor& out, const Tensor& total, const Tensor& addend);

// total += addend, in the buffer of either where that is reusable. An undefined total becomes the addend as
// it is; later terms are added in `dtype`. Each term has that dtype, or 16 bits beside f32.
void accumulate(Tensor& total, Tensor addend, DType dtype);
}  // namespace backreel::detail

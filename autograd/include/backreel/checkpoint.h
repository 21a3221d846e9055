#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// @{ Activation checkpointing: calls the function, but keeps nothing that its ops save. Backward recomputes
/// that, with the same random numbers, and gives bit-identical gradients. The function is copied, and what it
/// captures by reference must live until backward. It must run the same ops each time, which backward checks,
/// and may neither call backward nor write to a tensor that it did not make. Backward throws if a tensor that
/// it read was written to meanwhile.
Tensor checkpoint(const Function& function, const Tensors& inputs);
Tensors checkpoint(const MultiFunction& function, const Tensors& inputs);
/// @}

}  // namespace backreel

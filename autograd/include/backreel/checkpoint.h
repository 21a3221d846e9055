#pragma once

#include <backreel/tensor.h>

namespace backreel {

/// Calls the function, but keeps nothing that its ops save: backward calls it again, with the same random
/// numbers, and gives the same gradients to the bit. The function is copied, and what it captures by
/// reference must last until then. It must do the same each time, which backward checks, and may neither call
/// backward nor write to a tensor that it did not make. Backward throws if a tensor that it read was written
/// to meanwhile.
Tensor checkpoint(const Function& function, const Tensors& inputs);
Tensors checkpoint(const MultiFunction& function, const Tensors& inputs);

}  // namespace backreel

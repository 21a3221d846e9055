#pragma once

#include <backreel/tensor.h>

#include <functional>

namespace backreel::detail {

// Splits tensors of one shape in the same way, into views of at most `max_elements` that follow each other in
// row-major order. That bounds the scratch memory of a pass over them.
void for_each_piece(const Tensors& tensors, int64_t max_elements,
                    const std::function<void(const Tensors& pieces)>& visit);

}  // namespace backreel::detail

#pragma once

#include <backreel/tensor.h>

#include <functional>

namespace backreel::detail {

// Cuts tensors of one shape alike, into views of at most `most_elements` that follow each other in
// row-major order. That bounds the scratch memory of a pass over them.
void for_each_piece(const Tensors& tensors, int64_t most_elements,
                    const std::function<void(const Tensors& pieces)>& visit);

}  // namespace backreel::detail

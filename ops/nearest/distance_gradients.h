#pragma once

#include <backreel/knn.h>

#include "core/tensor/checks.h"

namespace backreel::detail {

// Returns the distances, [N] or [N, k], with a gradient to x and y that holds the indices fixed.
Tensor record_distances(const Checks& check, const Tensor& x, const Tensor& y, Metric metric,
                        const Knn& found);

}  // namespace backreel::detail

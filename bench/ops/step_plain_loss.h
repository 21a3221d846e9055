#pragma once

#include "bench/ops/step_batches.h"

namespace bench {

// The language model's loss from elementary ops, in a wider dtype than its parameters. These are in the order
// of lm::Model::parameters().
double plain_loss(const br::Tensors& parameters, const Batch& batch);

}  // namespace bench

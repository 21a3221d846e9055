#include <backreel/distributed.h>

#include "core/tensor/copy.h"
#include "distributed/exchange.h"

namespace backreel {
namespace {

using namespace detail;

Replica& usable(const Checks& check, const std::shared_ptr<Replica>& replica) {
  check.that(replica != nullptr, "this one has been moved from");
  return *replica;
}

// The rank's weight, unless that would lose the other leaves' gradients, or a 16-bit loss would round it.
double seed_for(const Tensor& loss, double weight) {
  const auto narrow = static_cast<float>(weight);
  const bool is_held =
      element_size(loss.dtype()) > 2 || (BFloat16(narrow) == weight && Half(narrow) == weight);
  return weight > 0 && is_held ? weight : 1;
}

}  // namespace

DataParallel::DataParallel(const Communicator& ranks, Tensors parameters, const DataParallelOptions& options)
    : replica_(std::make_shared<Replica>(Checks("DataParallel"), ranks, std::move(parameters), options)) {}

void DataParallel::backward(const Tensor& loss, const BackwardOptions& options) {
  constexpr Checks check("DataParallel::backward");
  Replica& replica = usable(check, replica_);
  check.floating("the loss", loss);
  check.that(loss.numel() == 1, "the loss must have one element, but is ", about(loss));

  const double seed = seed_for(loss, replica.weight());
  Exchange exchange(check, replica, seed, loss.requires_grad());
  if (loss.requires_grad()) {
    run_pass(loss, filled(loss.shape(), loss.dtype(), loss.device(), seed), options, &exchange);
  } else {
    exchange.begin({});
  }
  exchange.end();
}

void DataParallel::set_share(double share) {
  constexpr Checks check("DataParallel::set_share");
  usable(check, replica_).set_share(check, share);
}

void DataParallel::average_gradients() {
  constexpr Checks check("DataParallel::average_gradients");
  Exchange exchange(check, usable(check, replica_), 1, true);
  exchange.begin({});
  exchange.end();
}

}  // namespace backreel

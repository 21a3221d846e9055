#include <backreel/distributed.h>

#include "copy.h"
#include "exchange.h"

namespace backreel {
namespace {

using namespace detail;

Replica& usable(const Checks& check, const std::shared_ptr<Replica>& replica) {
  check.that(replica != nullptr, "this one has been moved from");
  return *replica;
}

}  // namespace

DataParallel::DataParallel(const Communicator& ranks, Tensors parameters, const DataParallelOptions& options)
    : replica_(std::make_shared<Replica>(Checks("DataParallel"), ranks, std::move(parameters), options)) {}

void DataParallel::backward(const Tensor& loss, const BackwardOptions& options) {
  constexpr Checks check("DataParallel::backward");
  Replica& replica = usable(check, replica_);
  check.floating("the loss", loss);
  check.that(loss.numel() == 1, "the loss must have one element, but is ", about(loss));

  Exchange exchange(check, replica, loss.requires_grad());
  if (loss.requires_grad()) {
    run_pass(loss, filled(loss.shape(), loss.dtype(), loss.device(), replica.weight()), options, &exchange);
  } else {
    exchange.begin({});
  }
  exchange.end();
}

void DataParallel::average_gradients() {
  constexpr Checks check("DataParallel::average_gradients");
  Exchange exchange(check, usable(check, replica_), true);
  exchange.begin({});
  exchange.end();
}

}  // namespace backreel

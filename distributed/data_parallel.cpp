#include <backreel/distributed.h>

#include "core/tensor/copy.h"
#include "distributed/reducer.h"

namespace backreel {
namespace {

using namespace detail;

Replica& usable(const Checks& check, const std::shared_ptr<Replica>& replica) {
  check.that(replica != nullptr, "this one has been moved from");
  return *replica;
}

// The rank's weight, unless a 16-bit loss rounds it, or it is 0 and would erase other leaves' gradients.
double loss_scale_for(const Tensor& loss, double weight) {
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

  const double loss_scale = loss_scale_for(loss, replica.weight());
  Reducer reducer(check, replica, loss_scale, loss.requires_grad());
  if (loss.requires_grad()) {
    run_backward(loss, filled(loss.shape(), loss.dtype(), loss.device(), loss_scale), options, &reducer);
  } else {
    reducer.begin({});
  }
  reducer.end();
}

void DataParallel::set_share(double share) {
  constexpr Checks check("DataParallel::set_share");
  usable(check, replica_).set_share(check, share);
}

void DataParallel::average_gradients() {
  constexpr Checks check("DataParallel::average_gradients");
  Reducer reducer(check, usable(check, replica_), 1, true);
  reducer.begin({});
  reducer.end();
}

}  // namespace backreel

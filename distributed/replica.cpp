#include "distributed/replica.h"

#include <backreel/creation.h>

#include <cmath>

#include "autograd/in_place.h"
#include "autograd/tape.h"
#include "core/runtime/capture.h"
#include "ops/optim/optimizer_state.h"

namespace backreel::detail {
namespace {

// A call to NCCL takes tens of microseconds, in which its links could have carried megabytes.
constexpr size_t default_bucket_bytes(Device device) { return size_t{device.is_cpu() ? 1U : 25U} << 20U; }

}  // namespace

Replica::Replica(const Checks& check, Communicator ranks, Tensors parameters,
                 const DataParallelOptions& options)
    : ranks_(std::move(ranks)), parameters_(std::move(parameters)) {
  // A list that is empty on some ranks only is one more difference.
  if (!parameters_.empty()) check_parameters(check, parameters_);
  for (const Tensor& parameter : parameters_) {
    check.same_device("the first parameter", parameters_[0], "each other", parameter);
    check_writable(check, parameter.detach());
  }
  group().begin_collective(check, "DataParallel()", Device::cpu());
  first_call_ = group().call_count();
  compare_parameters(check);
  check_parameters(check, parameters_);

  bucket_bytes_ = options.bucket_bytes.value_or(default_bucket_bytes(device()));
  if (const auto found = group().first_difference({std::to_string(bucket_bytes_)})) {
    check.fail("every rank must have the same bucket_bytes, but rank 0 has ", found->on_rank_0, " and rank ",
               found->rank, " has ", found->on_rank);
  }
  set_share(check, options.share);
  for (const Tensor& parameter : parameters_) ranks_.broadcast(parameter.detach());
}

// Each rank adds up the same numbers in the same order, and so gets the same total.
void Replica::set_share(const Checks& check, double share) {
  refuse_setting_in_capture(check.op());
  const std::vector<double> shares = ranks_.all_gather(tensor(std::vector{share})).to_vector<double>();
  double total = 0;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    total += shares[rank];
    check.that(shares[rank] >= 0 && std::isfinite(total), "share must be finite and 0 or more, but is ",
               shares[rank], " on rank ", rank);
  }
  check.that(total > 0, "some rank's share must be above 0");
  weights_ = shares;
  for (double& weight : weights_) weight /= total;
}

Collectives& Replica::begin_collective(const Checks& check) {
  Collectives& collectives = group().begin_collective(
      check, message("an exchange for the DataParallel from call ", first_call_), device());
  compare_parameters(check);
  if (Capture* capture = Capture::in_progress()) {
    capture->guard_replays([self = shared_from_this(), check, captured = weights_] {
      check.that(self->weights_ == captured,
                 "the shares have changed since this function was captured. Capture it again, or keep them "
                 "and scale the loss");
    });
  }
  return collectives;
}

void Replica::compare_parameters(const Checks& check) {
  grad_dtypes_.resize(parameters_.size());
  signatures_.resize(parameters_.size());
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& parameter = parameters_[i];
    GradDType now;
    if (parameter.requires_grad()) now = grad_dtype_at(TensorImpl::of(parameter).source);
    if (now == grad_dtypes_[i] && !signatures_[i].empty()) continue;
    grad_dtypes_[i] = now;
    signatures_[i] = signature_text(parameter);
    if (now != parameter.dtype()) {
      signatures_[i] += now ? message(" with a gradient in ", *now) : " (untracked)";
    }
  }

  const std::optional<Group::Difference> found = group().first_difference(signatures_);
  if (!found) return;
  const std::vector<std::string> counts = group().network().all_gather(std::to_string(parameters_.size()));
  const auto or_missing = [](const std::string& text) { return text.empty() ? "missing" : text; };
  check.fail("every rank must have the same parameters, but parameter ", found->position, " is ",
             or_missing(found->on_rank_0), " for rank 0, and ", or_missing(found->on_rank), " for rank ",
             found->rank,
             counts[0] == counts[found->rank]
                 ? ""
                 : message(". They have ", counts[0], " and ", counts[found->rank], " parameters"));
}

}  // namespace backreel::detail

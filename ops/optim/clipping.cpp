#include "ops/optim/clipping.h"

#include <backreel/optimizers.h>
#include <backreel/reductions.h>

#include <cstring>

#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/runtime/capture.h"
#include "core/tensor/copy.h"
#include "core/tensor/tensor_impl.h"
#include "ops/optim/optimizer_state.h"

namespace backreel {

using namespace detail;

MeasuredGradients::MeasuredGradients(const Checks& check, const Tensors& parameters, double max_norm) {
  check.that(max_norm >= 0, "max_norm must be 0 or more, but is ", max_norm);

  const Device device = parameters[0].device();
  std::vector<ListedGradient> listed;
  int64_t chunks = 0;
  for (const Tensor& parameter : parameters) {
    check.same_device("the first parameter", parameters[0], "each other", parameter);
    Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    listed.push_back({grad.dtype(), grad.numel(), chunks, grad.raw_data()});
    chunks += chunks_for(grad.numel());
    grads.push_back(std::move(grad));
  }
  norm = allocate({}, f64, device);
  if (grads.empty()) {
    fill(norm, 0);
    return;
  }

  const size_t bytes = listed.size() * sizeof(ListedGradient);
  table_ = values_from_host(device, bytes,
                            [listed, bytes](void* host) { std::memcpy(host, listed.data(), bytes); });
  list = {static_cast<const ListedGradient*>(table_.raw_data()), std::ssize(listed), chunks};
  const Tensor by_chunk = allocate({chunks, 2}, f64, device);
  launch(device, SumSquaresParams{list, static_cast<SumOfSquares*>(by_chunk.raw_data())});
  total_ = sum(by_chunk, 0);
  clipping = {static_cast<const SumOfSquares*>(total_.raw_data()), max_norm, norm.data<double>()};
}

Tensor clip_grad_norm(const Tensors& parameters, double max_norm) {
  constexpr Checks check("clip_grad_norm");
  const Span span(check.op());
  check_parameters(check, parameters);
  const MeasuredGradients measured(check, parameters, max_norm);
  for (const Tensor& grad : measured.grads) mark_written(grad);
  if (!measured.grads.empty()) launch(measured.norm.device(), ClipParams{measured.list, measured.clipping});
  return measured.norm;
}

}  // namespace backreel

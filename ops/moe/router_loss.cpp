#include <backreel/elementwise.h>
#include <backreel/indexing.h>
#include <backreel/nn.h>
#include <backreel/reductions.h>
#include <backreel/router.h>

#include <limits>

#include "core/kernels/range_check.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "ops/common/index_argument.h"

namespace backreel {
namespace {

using namespace detail;

// How many slots each expert has, on the experts' device.
Tensor count_slots(const Checks& check, const Tensor& experts, int64_t expert_count) {
  const IndexArgument ids(check, "experts", experts, experts.device());
  for_each_index(experts.device(), experts.numel(),
                 RangeCheck{experts.dtype(), ids.view().data, -1, expert_count - 1,
                            ids.sink("an expert is {}, but must be from {} to {}")});
  return bincount(experts + 1, expert_count + 1).slice(0, 1, expert_count + 1);
}

}  // namespace

Tensor load_balancing_loss(const Tensor& logits, const Tensor& experts, RouterScores scores) {
  constexpr Checks check("load_balancing_loss");
  const Span span(check.op());
  check.floating("logits", logits);
  check.rank("logits", logits, 2, "[tokens, experts]");
  check.that(experts.defined() && experts.dim() == 2 && experts.size(0) == logits.size(0),
             "experts must be [", logits.size(0), ", choices] for logits ", about(logits), ", but is ",
             about(experts));
  if (!experts.device().is_cpu()) check.same_device("logits", logits, "experts", experts);
  const int64_t expert_count = logits.size(1);
  const DType wide = wide_dtype(logits.dtype());

  const Tensor slots = count_slots(check, experts, expert_count).to(wide);
  const Tensor is_counted = sum(experts >= 0, 1, true) > 0;
  const Tensor pairs = maximum(sum(slots) * sum(is_counted).to(wide), 1);
  const Tensor factors = slots * static_cast<double>(expert_count) / pairs;
  // A row of -inf has probabilities of 0 and no gradient, whatever the padding held.
  const Tensor masked =
      where(is_counted.to(logits.device()), logits.to(wide), -std::numeric_limits<double>::infinity());
  // Through their logarithms, sigmoids that all underflow still divide by their sum.
  const Tensor log_scores = scores == RouterScores::sigmoid ? -softplus(-masked) : masked;
  return sum(sum(softmax(log_scores, 1), 0) * factors.to(logits.device()));
}

}  // namespace backreel

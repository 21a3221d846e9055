#include "autograd/apply_rule.h"

#include <algorithm>

#include "autograd/pass.h"

namespace backreel::detail {

Tensors apply_rule(const Checks& check, const Recording& call, const Tensors& grads,
                   const std::vector<bool>& needs) {
  check.that(needs.size() == call.inputs.size(), "needs must have ", call.inputs.size(), " entries, but has ",
             needs.size());
  if (std::ranges::count(needs, true) == 0) return Tensors(needs.size());
  const Span span(check.op(), Span::Kind::backward);
  const NoGrad no_grad;

  // A record whose inputs are fresh leaves tells the rule their shapes and dtypes.
  const auto record = std::make_shared<Record>(Call{check.op(), call.inputs, {}, {}, {}});
  for (size_t i = 0; i < needs.size(); ++i) {
    const bool is_needed = needs[i] && call.inputs[i].defined();
    record->inputs[i] = {is_needed ? std::make_shared<Record>(call.inputs[i]) : nullptr, 0};
  }
  Rule rule(call.saved.size());
  rule.backward = call.backward;
  for (size_t i = 0; i < call.saved.size(); ++i) rule.saved[i].tensor = call.saved[i];

  const Records records = reachable_from(record);
  PendingGrads pending(records);
  Tensors results = BackwardFrame{*record, rule, grads, pending}.call_rule();
  for (size_t i = 0; i < results.size(); ++i) {
    if (!record->inputs[i].record) results[i] = {};
  }
  return results;
}

}  // namespace backreel::detail

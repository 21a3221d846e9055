#include <backreel/autograd.h>

#include <algorithm>
#include <span>
#include <utility>

#include "autograd/grad_mode.h"
#include "autograd/recompute/segment.h"
#include "autograd/record_one.h"
#include "autograd/tape.h"
#include "core/tensor/checks.h"

namespace backreel {
namespace {

using namespace detail;

// Null if no input is tracked.
std::shared_ptr<Record> record_of(Call call) {
  for (const Tensor& output : call.outputs) {
    Checks("record").that(output.defined(), "every output of ", call.name,
                          " must hold a tensor, but one is undefined");
  }
  return std::ranges::any_of(call.inputs, is_tracked) ? std::make_shared<Record>(std::move(call)) : nullptr;
}

// Makes the record, or none, the history of the outputs.
void append(const std::shared_ptr<Record>& record, std::span<Tensor> outputs) {
  if (record) move_rule_to_segment(*record);
  for (size_t index = 0; index < outputs.size(); ++index) {
    Tensor& output = outputs[index];
    const bool tracked = record && is_floating_point(output.dtype());
    // Another holder of the handle may be an input, or the rule, which would make a cycle.
    if (output.requires_grad() || (tracked && !TensorImpl::is_sole_handle(output))) output = output.detach();
    if (tracked) {
      TensorImpl& impl = TensorImpl::of(output);
      impl.requires_grad = true;
      impl.source = {record, index};
    }
  }
}

}  // namespace

Tensors record(std::string_view name, Recording recording) {
  auto& [inputs, outputs, saved, backward] = recording;
  append(record_of({name, inputs, outputs, saved, std::move(backward)}), outputs);
  return std::move(outputs);
}

Tensor record(std::string_view name, const Tensors& inputs, Tensor output,
              std::function<Tensors(const Tensor& grad_output)> backward) {
  Call call{.name = name, .inputs = inputs, .outputs = {&output, 1}, .saved = {}, .backward = {}};
  if (backward) {
    call.backward = [rule = std::move(backward)](const BackwardContext& context) {
      return rule(context.grad());
    };
  }
  const std::shared_ptr<Record> record = record_of(std::move(call));
  if (record) {
    for (const Tensor& input : inputs) {
      if (input.defined()) record->rule.version_checks.push_back(VersionCheck::on(input));
    }
    record->rule.version_checks.push_back(VersionCheck::on(output));
  }
  append(record, {&output, 1});
  return output;
}

Tensor detail::record_one(std::string_view name, std::initializer_list<Tensor> inputs, Tensor output,
                          std::initializer_list<Tensor> saved,
                          std::function<Tensors(const BackwardContext&)> backward) {
  const std::span<Tensor> outputs(&output, 1);
  append(record_of({name, inputs, outputs, saved, std::move(backward)}), outputs);
  return output;
}

}  // namespace backreel

#include <backreel/autograd.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "checks.h"
#include "grad_mode.h"
#include "tape.h"

namespace backreel {
namespace {

using namespace detail;

constinit std::atomic<uint64_t> last_sequence = 0;

void watch(Record& record, const Tensor& tensor) {
  if (!tensor.defined()) return;
  const std::shared_ptr<Storage>& storage = TensorImpl::of(tensor).storage;
  record.watches.push_back({storage, storage->version, Signature::of(tensor)});
}

std::shared_ptr<Record> append_record(std::string_view name, Recording& recording) {
  std::shared_ptr<Record> record = Record::make();
  record->name = name;
  record->sequence = ++last_sequence;
  record->backward = std::move(recording.backward);
  record->inputs.reserve(recording.inputs.size());
  for (const Tensor& input : recording.inputs) {
    record->inputs.push_back(input.requires_grad() ? TensorImpl::of(input).source : Edge{});
  }
  for (const Tensor& output : recording.outputs) record->outputs.push_back(Signature::of(output));
  record->saved = std::move(recording.saved);
  for (Tensor& saved : record->saved) {
    watch(*record, saved);
    if (saved.requires_grad()) saved = saved.detach();
  }
  return record;
}

}  // namespace

Tensors record(std::string_view name, Recording recording) {
  for (const Tensor& output : recording.outputs) {
    Checks("record").that(output.defined(), "every output of ", name,
                          " must hold a tensor, but one is undefined");
  }
  const std::shared_ptr<Record> record =
      std::ranges::any_of(recording.inputs, is_tracked) ? append_record(name, recording) : nullptr;

  for (size_t index = 0; index < recording.outputs.size(); ++index) {
    Tensor& output = recording.outputs[index];
    const bool tracked = record && is_floating_point(output.dtype());
    // A new handle, because the closure may hold the old one, and the old one may be an input.
    if (tracked || output.requires_grad()) output = output.detach();
    if (tracked) {
      TensorImpl& impl = TensorImpl::of(output);
      impl.requires_grad = true;
      impl.source = {record, index};
    }
  }
  return std::move(recording.outputs);
}

Tensor record(std::string_view name, const Tensors& inputs, Tensor output,
              std::function<Tensors(const Tensor& grad_output)> backward) {
  Recording recording{.inputs = inputs, .outputs = {std::move(output)}};
  if (backward) {
    recording.backward = [rule = std::move(backward)](const BackwardContext& context) {
      return rule(context.grad());
    };
  }
  Tensor result = record(name, std::move(recording))[0];
  if (result.requires_grad()) {
    Record& appended = *TensorImpl::of(result).source.record;
    for (const Tensor& input : inputs) watch(appended, input);
    watch(appended, result);
  }
  return result;
}

}  // namespace backreel

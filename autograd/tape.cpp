#include "autograd/tape.h"

#include <algorithm>
#include <queue>

#include "core/profiler/span.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/layout.h"

namespace backreel::detail {
namespace {

constexpr Checks check("backward");

constinit std::atomic<uint64_t> next_leaf_sequence = 0;
constinit std::atomic<uint64_t> next_call_sequence = uint64_t{1} << 63U;

// The members through which a record may own other records.
struct OwningMembers {
  decltype(Record::inputs) inputs;
  Rule rule;
  SegmentRef segment_ref;
};

// The tensor's elements, in memory of their own. The strides stay unless they leave gaps. A tensor that lies
// inside an earlier one shares its copy, as attention's values may lie in its keys.
Tensor private_copy(const Tensor& tensor, std::span<const Tensor> earlier, const SavedTensor* copies) {
  const auto span_of = [](const Tensor& x) { return elements_spanned(x.shape(), x.strides()); };
  const auto keeps_strides = [&](const Tensor& x) { return span_of(x) <= x.numel(); };
  for (size_t i = 0; i < earlier.size(); ++i) {
    const Tensor& other = earlier[i];
    if (other.defined() && TensorImpl::of(other).storage->copies_on_save && other.dtype() == tensor.dtype() &&
        other.raw_data() == tensor.raw_data() && keeps_strides(other) && span_of(tensor) <= span_of(other)) {
      return view_of(copies[i].tensor, tensor.shape(), tensor.strides());
    }
  }
  if (!keeps_strides(tensor)) return copy_of(tensor);
  return view_of(copy_of(view_of(tensor, {span_of(tensor)}, {1})), tensor.shape(), tensor.strides());
}

// An input's history is kept by its edge anyway. Any other tensor must not keep its own alive.
SavedTensor save(const Tensor& tensor, std::span<const Tensor> inputs) {
  if (!tensor.defined()) return {};
  const TensorImpl& impl = TensorImpl::of(tensor);
  const auto is_it = [&](const Tensor& input) { return input.defined() && &TensorImpl::of(input) == &impl; };
  const bool brings_history = impl.requires_grad && std::ranges::none_of(inputs, is_it);
  return {brings_history ? tensor.detach() : tensor, StorageVersion(impl)};
}

[[noreturn]] void fail_as_modified(std::string_view op, const Signature& signature) {
  check.fail(op, " saved a tensor (", signature,
             ") that was modified in place afterwards. Change it after backward, or change a clone()");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Signature& signature) {
  return out << signature.dtype << signature.shape << ' ' << signature.device;
}

VersionCheck VersionCheck::on(const Tensor& tensor) {
  const TensorImpl& impl = TensorImpl::of(tensor);
  return {impl.storage, StorageVersion(impl), Signature::of(tensor)};
}

bool VersionCheck::changed() const {
  const std::shared_ptr<Storage> alive = storage.lock();
  return alive && version.is_stale(*alive);
}

Rule::Rule(Call& call)
    : backward(std::move(call.backward)), saved(call.saved.size()), is_user_defined(is_in_users_code()) {
  for (size_t i = 0; i < saved.size(); ++i) {
    const Tensor& tensor = call.saved[i];
    saved[i] = tensor.defined() && TensorImpl::of(tensor).storage->copies_on_save
                   ? save(private_copy(tensor, call.saved.first(i), saved.begin()), {})
                   : save(tensor, call.inputs);
  }
}

void Rule::check_unchanged(std::string_view op) const {
  for (const SavedTensor& one : saved) {
    if (one.changed()) fail_as_modified(op, Signature::of(one.tensor));
  }
  for (const VersionCheck& version_check : version_checks) {
    if (version_check.changed()) fail_as_modified(op, version_check.signature);
  }
}

void Rule::clear() {
  backward = nullptr;
  saved.clear();
  version_checks.clear();
}

Record::Record(Call call)
    : sequence(next_call_sequence++),
      inputs(call.inputs.size()),
      outputs(call.outputs.size()),
      rule(call),
      name(call.name) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (call.inputs[i].requires_grad()) inputs[i] = TensorImpl::of(call.inputs[i]).source;
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = Signature::of(call.outputs[i]);
    has_16_bit_output |= is_16_bit_float(outputs[i].dtype);
  }
}

Record::Record(const Tensor& leaf_tensor)
    : sequence(next_leaf_sequence++),
      has_16_bit_output(is_16_bit_float(leaf_tensor.dtype())),
      leaf(std::make_unique<Leaf>()),
      outputs(1),
      name("leaf") {
  outputs[0] = Signature::of(leaf_tensor);
  leaf->grad_dtype = leaf_tensor.dtype();
}

// Iterative, so a long chain needs no deep stack: nested destructors queue their members for the outermost.
Record::~Record() {
  if (inputs.size() == 0) return;
  thread_local std::vector<OwningMembers>* outermost_queue = nullptr;
  if (outermost_queue != nullptr) {
    try {
      outermost_queue->push_back({std::move(inputs), std::move(rule), std::move(segment_ref)});
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // They have been dropped here instead, which takes only stack.
    }
    return;
  }
  std::vector<OwningMembers> queue;
  outermost_queue = &queue;
  release();
  while (!queue.empty()) {
    const OwningMembers dropped = std::move(queue.back());
    queue.pop_back();
  }
  outermost_queue = nullptr;
}

void Record::check_runnable() const {
  check.that(!consumed, "an earlier backward has already run and freed the record of ", name,
             ". Call detach() on what you carry from step to step, such as a cache, or pass "
             "{.retain_tape = true} to the earlier backward");
  check.that(rule.backward || segment_ref.segment, name,
             " has no gradient rule. Call detach() on its input to treat it as constant");
  rule.check_unchanged(name);
}

void Record::release() {
  rule.clear();
  segment_ref = {};
  inputs.clear();
}

ViewInfo view_info_of(const Tensor& tracked) {
  const Edge& source = TensorImpl::of(tracked).source;
  return source.record->view_info ? *source.record->view_info
                                  : ViewInfo{source, dense_strides(tracked.shape())};
}

// Edges lead to lower sequence numbers, so duplicates leave the queue together and no visited set is needed.
// Leaves would stay in the queue until the end, so they are sorted separately.
Records reachable_from(const std::shared_ptr<Record>& root) {
  using Found = std::pair<uint64_t, const std::shared_ptr<Record>*>;
  std::priority_queue<Found> calls;
  std::vector<Found> leaves;
  const auto find = [&](const std::shared_ptr<Record>& record) {
    if (record->leaf) {
      leaves.emplace_back(record->sequence, &record);
    } else {
      calls.emplace(record->sequence, &record);
    }
  };
  Records records;
  const auto append_once = [&](const std::shared_ptr<Record>& record) {
    const bool is_new = records.empty() || records.back() != record;
    if (is_new) records.push_back(record);
    return is_new;
  };

  find(root);
  while (!calls.empty()) {
    const std::shared_ptr<Record>& call = *calls.top().second;
    calls.pop();
    if (!append_once(call) || call->consumed) continue;
    for (const Edge& edge : call->inputs) {
      if (edge.record) find(edge.record);
    }
  }
  std::ranges::sort(leaves, std::greater{}, &Found::first);
  for (const Found& leaf : leaves) append_once(*leaf.second);
  return records;
}

}  // namespace backreel::detail

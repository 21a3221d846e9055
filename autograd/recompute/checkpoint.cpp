// Activation checkpointing. The forward call keeps its records' edges and drops their rules; backward
// recomputes the rules. Both calls are traced, and must match.
#include <backreel/checkpoint.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "autograd/grad_mode.h"
#include "autograd/recompute/segment.h"
#include "core/cpu/hash.h"
#include "core/kernels/fingerprint_params.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/checks.h"
#include "core/tensor/copy.h"
#include "core/tensor/generator.h"
#include "core/tensor/storage_observer.h"
#include "core/util/override.h"

namespace backreel {
namespace detail {
namespace {

// What a record must share with its recomputed counterpart, to run that one's rule along its own edges.
struct RecordSignature {
  std::string name;
  std::vector<std::optional<Signature>> inputs;  // None where no gradient is needed.
  std::vector<Signature> outputs;
  bool has_rule = false;

  bool operator==(const RecordSignature&) const = default;
};

// What one call of a function did.
struct Trace {
  std::vector<RecordSignature> records;
  std::vector<VersionCheck> reads;  // Of tensors that it did not make, in order of first use.
  std::vector<Draw> draws;
  uint64_t calls = 0;  // A hash of its ops' names, scalar arguments and tensor views.
  // It took a tensor's address, or wrapped memory, so the trace does not determine what it computed.
  bool has_user_code = false;
};

}  // namespace

struct RecomputeSegment {
  MultiFunction function;
  Tensors inputs;
  Trace forward = {};
  Tensors fingerprints = {};  // Of the tracked outputs, if the trace has user code.
};

namespace {

constexpr Checks check("checkpoint");

RecordSignature signature_of(const Record& record) {
  RecordSignature signature{.name = record.name,
                            .inputs = {},
                            .outputs = {record.outputs.begin(), record.outputs.end()},
                            .has_rule = record.rule.backward != nullptr};
  for (const Edge& edge : record.inputs) {
    signature.inputs.push_back(edge.record ? std::optional(signature_at(edge)) : std::nullopt);
  }
  return signature;
}

// Such as "multiply(f32[2] cpu, untracked) -> f32[2] cpu".
std::string described(const RecordSignature& signature) {
  std::string inputs;
  for (const auto& input : signature.inputs) {
    inputs += message(inputs.empty() ? "" : ", ", input ? message(*input) : "untracked");
  }
  std::string outputs;
  for (const Signature& output : signature.outputs) outputs += message(outputs.empty() ? "" : ", ", output);
  return message(signature.name, '(', inputs, ") -> ", outputs,
                 signature.has_rule ? "" : " with no gradient rule");
}

std::string described(const VersionCheck& read) { return message("a tensor (", read.signature, ')'); }

// Traces one call of a segment's function on this thread.
class Tracer final : public StorageObserver {
 public:
  // Is given each new record, and its index in the segment.
  using TakeRule = std::function<void(Record& record, size_t index)>;

  static constinit inline thread_local Tracer* current = nullptr;

  Tracer(const std::vector<Draw>* to_repeat, TakeRule take_rule)
      : log_(to_repeat), take_rule_(std::move(take_rule)) {}

  void made(const std::shared_ptr<Storage>& storage) override {
    known_.try_emplace(storage, Known{known_.size(), true});
    trace_.has_user_code |= storage->is_external;
  }

  void used(const Tensor& tensor) override {
    trace_.has_user_code |= is_in_users_code();
    note(tensor);
  }

  void written(const Tensor& tensor) override {
    const auto found = known_.find(TensorImpl::of(tensor).storage);
    check.that(found != known_.end() && found->second.is_made,
               "the function runs twice, so it may write only to tensors that it made, but it writes to ",
               about(tensor), ", which existed before. Write to a clone(), or outside the function");
  }

  void given(const std::string_view& bytes) override { add_to_calls(xxh3(bytes.data(), bytes.size())); }

  void recorded(Record& record) {
    // A rule may read what forward did not.
    for (const SavedTensor& saved : record.rule.saved) {
      if (saved.tensor.defined()) note(saved.tensor);
    }
    for (const VersionCheck& read : record.rule.version_checks) {
      if (known_.try_emplace(read.storage, Known{known_.size()}).second) trace_.reads.push_back(read);
    }
    trace_.records.push_back(signature_of(record));
    take_rule_(record, trace_.records.size() - 1);
  }

  Tensors call(const RecomputeSegment& segment) {
    for (const Tensor& input : segment.inputs) {
      if (input.defined()) note(input);
    }
    const Override users_code(open_spans, 0);
    return segment.function(segment.inputs);
  }

  Trace take_trace() {
    trace_.draws = log_.draws();
    return std::move(trace_);
  }

 private:
  void add_to_calls(uint64_t value) {
    trace_.calls = std::rotl((trace_.calls ^ value) * 0x9e3779b97f4a7c15U, 29);
  }

  void note(const Tensor& tensor) {
    const TensorImpl& view = TensorImpl::of(tensor);
    const auto [entry, is_new] = known_.try_emplace(view.storage, Known{known_.size()});
    if (is_new) trace_.reads.push_back(VersionCheck::on(tensor));
    for (const uint64_t value :
         {entry->second.number, static_cast<size_t>(view.offset), static_cast<size_t>(view.dtype)}) {
      add_to_calls(value);
    }
    for (const Shape* entries : {&view.shape, &view.strides}) {
      for (const int64_t value : *entries) add_to_calls(value);
    }
  }

  struct Known {
    size_t number;  // In order of appearance, and so the same in both calls.
    bool is_made = false;
  };
  // Weak pointers keep no buffer alive, and stay distinct where addresses would be used again.
  std::map<std::weak_ptr<Storage>, Known, std::owner_less<>> known_;
  DrawLog log_;
  TakeRule take_rule_;
  Trace trace_;
  Override<Tracer*> as_current_{current, this};
};

template <class... Parts>
[[noreturn]] void fail_as_different(const Parts&... parts) {
  check.fail("the function must do the same when backward calls it again, but ", parts...,
             ". Capture by value whatever changes meanwhile");
}

template <class Step, class Equal>
void check_same_steps(std::string_view did, const std::vector<Step>& first, const std::vector<Step>& second,
                      Equal equal) {
  const auto [was, is] = std::ranges::mismatch(first, second, equal);
  if (was == first.end() && is == second.end()) return;
  fail_as_different("where it first ", did, ' ', was == first.end() ? "no more" : described(*was), " it now ",
                    did, ' ', is == second.end() ? "no more" : "another: " + described(*is));
}

void check_same(const Trace& first, const Trace& second) {
  check_same_steps("recorded", first.records, second.records, std::equal_to{});
  check_same_steps("read", first.reads, second.reads, [](const VersionCheck& a, const VersionCheck& b) {
    return !a.storage.owner_before(b.storage) && !b.storage.owner_before(a.storage);
  });
  if (first.draws.size() != second.draws.size()) {
    fail_as_different("it first drew ", first.draws.size(), " random tensors and now ", second.draws.size());
  }
  if (first.calls != second.calls) fail_as_different("it now calls other ops, or gives them other arguments");
}

// Hashes an output, which catches what no trace shows: a scalar passed to a user's own code. Given `earlier`
// hashes, it raises a fault unless they match.
Tensor fingerprint(const Tensor& output, const Tensor& earlier = {}) {
  const auto bytes = static_cast<int64_t>(byte_count(output));
  const Shape chunks{divide_up(bytes, FingerprintParams::kPieceBytes)};
  if (earlier.defined() && (earlier.shape() != chunks || earlier.device() != output.device())) {
    fail_as_different("it now returns another tensor (", about(output), ')');
  }
  Tensor hashes = earlier.defined() ? earlier : allocate(chunks, i64, output.device());
  if (bytes == 0) return hashes;
  const bool is_aligned = reinterpret_cast<uintptr_t>(output.raw_data()) % FingerprintParams::kAlignment == 0;
  const Tensor values = is_aligned ? dense(output) : copy_of(output);
  launch(
      output.device(),
      FingerprintParams{.data = values.raw_data(),
                        .bytes = bytes,
                        .hashes = static_cast<uint64_t*>(hashes.raw_data()),
                        .compares = earlier.defined(),
                        .differs = {runtime(output.device()).fault_slot(), check.op(),
                                    "the function must do the same when backward calls it again, but it now "
                                    "returns other values. Capture by value whatever changes meanwhile"}});
  return hashes;
}

void check_same_outputs(const Tensors& fingerprints, const Tensors& outputs) {
  if (outputs.size() != fingerprints.size()) fail_as_different("it now returns ", outputs.size(), " tensors");
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!fingerprints[i].defined()) continue;
    if (!outputs[i].requires_grad()) fail_as_different("its output ", i, " is now untracked");
    fingerprint(outputs[i], fingerprints[i]);
  }
}

}  // namespace

bool is_inside_segment() { return Tracer::current != nullptr; }

void move_rule_to_segment(Record& record) {
  if (Tracer::current != nullptr) Tracer::current->recorded(record);
}

void check_unchanged(const RecomputeSegment& segment) {
  for (const VersionCheck& read : segment.forward.reads) {
    if (!read.changed()) continue;
    Checks("backward")
        .fail("a checkpointed function read ", described(read),
              " that was modified in place afterwards. Change it after backward, or change a clone()");
  }
}

std::vector<Rule> recompute(const RecomputeSegment& segment) {
  check_unchanged(segment);
  const Span span("recompute", Span::Kind::region);
  const auto recording = enable_grad();
  std::vector<Rule> rules;
  Tracer tracer(&segment.forward.draws, [&rules](Record& record, size_t /*index*/) {
    rules.push_back(std::move(record.rule));
    record.consumed = true;
    record.release();
  });
  const Tensors outputs = tracer.call(segment);
  check_same(segment.forward, tracer.take_trace());
  if (segment.forward.has_user_code) check_same_outputs(segment.fingerprints, outputs);
  return rules;
}

}  // namespace detail

using namespace detail;

Tensors checkpoint(const MultiFunction& function, const Tensors& inputs) {
  check.that(function != nullptr, "the function is empty");
  if (!is_grad_enabled() || is_inside_segment()) return function(inputs);

  const auto segment = std::make_shared<RecomputeSegment>(RecomputeSegment{function, inputs});
  Tracer tracer(nullptr, [&segment](Record& record, size_t index) {
    if (record.rule.backward) record.segment_ref = {segment, index};
    record.rule.clear();
  });
  Tensors outputs = tracer.call(*segment);
  segment->forward = tracer.take_trace();
  if (!segment->forward.has_user_code) return outputs;
  const Span span(check.op());
  for (const Tensor& output : outputs) {
    segment->fingerprints.push_back(output.requires_grad() ? fingerprint(output) : Tensor{});
  }
  return outputs;
}

Tensor checkpoint(const Function& function, const Tensors& inputs) {
  check.that(function != nullptr, "the function is empty");
  return checkpoint([function](const Tensors& given) { return Tensors{function(given)}; }, inputs)[0];
}

}  // namespace backreel

#pragma once

#include <backreel/autograd.h>

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "autograd/leaf_gradient.h"
#include "autograd/small_array.h"
#include "core/tensor/storage_version.h"
#include "core/tensor/tensor_impl.h"
#include "core/util/fork.h"

namespace backreel::detail {

// A tensor's metadata, without its memory.
struct Signature {
  Shape shape;
  DType dtype = f32;
  Device device = Device::cpu();

  static Signature of(const Tensor& tensor) {
    const TensorImpl& impl = TensorImpl::of(tensor);
    return {impl.shape, impl.dtype, impl.storage->device};
  }
  bool operator==(const Signature&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Signature& signature);

struct SavedTensor {
  Tensor tensor;
  StorageVersion version;

  bool changed() const {
    return tensor.defined() && version.is_stale(*TensorImpl::of(tensor).storage, &TensorImpl::of(tensor));
  }
};

// Detects a write to a tensor's memory, without keeping that memory alive.
struct VersionCheck {
  std::weak_ptr<Storage> storage;
  StorageVersion version;
  Signature signature;

  static VersionCheck on(const Tensor& tensor);
  bool changed() const;
};

// A non-owning view of a Recording.
struct Call {
  std::string_view name;
  std::span<const Tensor> inputs, outputs, saved;
  std::function<Tensors(const BackwardContext&)> backward;
};

// A gradient rule: a backward function and its saved tensors.
struct Rule {
  std::function<Tensors(const BackwardContext&)> backward;
  SmallArray<SavedTensor, 2> saved;
  std::vector<VersionCheck> version_checks;  // On what the closure may hold.
  bool is_user_defined = false;

  Rule() = default;
  explicit Rule(Call& call);  // Takes the call's function.
  explicit Rule(size_t saved_count) : saved(saved_count) {}

  // Throws if a saved tensor was modified in place.
  void check_unchanged(std::string_view op) const;
  void clear();
};

struct RecomputeSegment;

// A record's position in one call of a checkpointed function.
struct SegmentRef {
  std::shared_ptr<const RecomputeSegment> segment;
  size_t index = 0;
};

struct Leaf {
  ForkSafeMutex mutex;  // Threads with tapes of their own may share a leaf.
  LeafGradient grad;
  DType grad_dtype = f32;
};

// Where a view's elements lie in a dense gradient of its base tensor, skipping any views between.
struct ViewInfo {
  Edge base;
  Shape strides;
  int64_t offset = 0;
  bool is_part = false;  // A slice: the record's one input is the base, and its rule adds to these elements.
};

// One call of an op, or a leaf. Results own their records, and records own those of their inputs.
struct Record {
  // The fields that every walk over the tape reads come first, to share a cache line.

  // Unique, and rising with each call. Leaves have the lowest, so their gradients change after every op has
  // run.
  uint64_t sequence;
  // A pass that frees it has reserved it, so its inputs and rule may be gone. See TapeReservation.
  bool consumed = false;
  bool has_16_bit_output = false;
  std::atomic<int> retaining_passes = 0;
  std::unique_ptr<Leaf> leaf;
  SmallArray<Edge, 2> inputs;  // Null where no gradient is needed.
  SmallArray<Signature, 1> outputs;
  Rule rule;
  SegmentRef segment_ref;                     // In a segment, this stands in for the rule.
  std::unique_ptr<const ViewInfo> view_info;  // Of a view.
  std::string name;

  explicit Record(Call call);
  explicit Record(const Tensor& leaf_tensor);
  ~Record();

  // Throws unless the record can run, and its saved tensors are unchanged.
  void check_runnable() const;
  // Drops the rule and the edges.
  void release();
};

inline const Signature& signature_at(const Edge& edge) { return edge.record->outputs[edge.output]; }

// A tensor that is no view is its own base.
ViewInfo view_info_of(const Tensor& tracked);

// The dtype in which gradients are summed at the end of an edge.
inline DType grad_dtype_at(const Edge& edge) {
  return edge.record->leaf ? edge.record->leaf->grad_dtype : signature_at(edge).dtype;
}

using Records = std::vector<std::shared_ptr<Record>>;

// `root` and every record that it depends on, by descending sequence number. It stops at consumed ones.
Records reachable_from(const std::shared_ptr<Record>& root);

// For code that goes on to add to a leaf's gradient. One that accumulates in f32 comes in `f32_sum` alone.
LeafGradient grad_to_add_to(const Tensor& leaf);
// Nobody else may hold the new gradient.
void replace_grad(const Tensor& leaf, LeafGradient grad);

}  // namespace backreel::detail

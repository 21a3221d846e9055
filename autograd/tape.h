#pragma once

#include <backreel/autograd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "autograd/leaf_gradient.h"
#include "autograd/small_array.h"
#include "core/tensor/storage_version.h"
#include "core/tensor/tensor_impl.h"
#include "core/util/fork.h"

namespace backreel::detail {

// What is known of a tensor without keeping it alive.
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

struct Saved {
  Tensor tensor;
  StorageVersion version;

  bool changed() const {
    return tensor.defined() && version.is_stale(*TensorImpl::of(tensor).storage, &TensorImpl::of(tensor));
  }
};

// Notices a write to a tensor's memory, without keeping that memory alive.
struct Watch {
  std::weak_ptr<Storage> storage;
  StorageVersion version;
  Signature signature;

  static Watch on(const Tensor& tensor);
  bool changed() const;
};

// A Recording, wherever its tensors are held.
struct Call {
  std::string_view name;
  std::span<const Tensor> inputs, outputs, saved;
  std::function<Tensors(const BackwardContext&)> backward;
};

// A backward function, and all that only it needs.
struct Rule {
  std::function<Tensors(const BackwardContext&)> backward;
  SmallArray<Saved, 2> saved;
  std::vector<Watch> watches;  // On what the closure may hold.
  bool is_users = false;

  Rule() = default;
  explicit Rule(Call& call);  // Takes the call's function.

  // Throws unless `backward` would see what forward saw.
  void check_unchanged(std::string_view op) const;
  void clear();
};

struct Segment;

// Where a record lies in the call of a checkpointed function.
struct Place {
  std::shared_ptr<const Segment> segment;
  size_t index = 0;
};

struct Leaf {
  ForkSafeMutex mutex;  // Threads with tapes of their own may share a leaf.
  LeafGradient grad;
  DType grad_dtype = f32;
};

// Where the elements of a view lie in a dense gradient of the tensor behind it, through any views between.
struct Window {
  Edge base;
  Shape strides;
  int64_t offset = 0;
};

// One call of an op, or a leaf. Results own their records, and records own those of their inputs.
struct Record {
  // What each walk over the tape reads comes first, to share a cache line.

  // Unique. Later calls have higher numbers, and leaves the lowest, so they change only after every op has
  // run.
  uint64_t sequence;
  // A pass that frees it has taken it, so its inputs and rule may be gone. See Claim.
  bool spent = false;
  bool has_16_bit_output = false;
  std::atomic<int> retaining_passes = 0;
  std::unique_ptr<Leaf> leaf;
  SmallArray<Edge, 2> inputs;  // Null where no gradient is needed.
  SmallArray<Signature, 1> outputs;
  Rule rule;
  Place place;                           // In a segment, this stands in for the rule.
  std::unique_ptr<const Window> window;  // Of a view.
  std::string name;

  explicit Record(Call call);
  explicit Record(const Tensor& leaf_tensor);
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;
  ~Record();

  // Throws unless the record can run and would see what forward saw.
  void check_runnable() const;
  // Drops all that only running it needed.
  void release();
};

inline const Signature& signature_at(const Edge& edge) { return edge.record->outputs[edge.output]; }

// The dtype in which gradients are summed at the end of an edge.
inline DType grad_dtype_at(const Edge& edge) {
  return edge.record->leaf ? edge.record->leaf->grad_dtype : signature_at(edge).dtype;
}

using Records = std::vector<std::shared_ptr<Record>>;

// Every record that `root` depends on, itself included, by falling sequence number. It stops at spent ones.
Records reachable_from(const std::shared_ptr<Record>& root);

// For code that goes on to add to a leaf's gradient. A long sum comes in f32 alone.
LeafGradient grad_to_add_to(const Tensor& leaf);
// Puts a gradient that nobody else holds in the place of a leaf's own.
void replace_grad(const Tensor& leaf, LeafGradient grad);

}  // namespace backreel::detail

#pragma once

#include <backreel/autograd.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tensor_impl.h"

namespace backreel::detail {

// What is known of a tensor without keeping it alive.
struct Signature {
  Shape shape;
  DType dtype;
  Device device;

  static Signature of(const Tensor& tensor) { return {tensor.shape(), tensor.dtype(), tensor.device()}; }
};

std::ostream& operator<<(std::ostream& out, const Signature& signature);

// Notices a write to a tensor's memory, without keeping that memory alive.
struct Watch {
  std::weak_ptr<Storage> storage;
  uint64_t version;
  Signature signature;
};

struct Leaf {
  std::mutex mutex;  // Threads with tapes of their own may share a leaf.
  Tensor grad;
  DType grad_dtype = f32;
};

// One call of an op, or a leaf. Results own their records, and records own those of their inputs.
struct Record {
  std::string name;
  // Later calls have higher numbers. Leaves have 0, so they change only after every op has run.
  uint64_t sequence = 0;
  std::vector<Edge> inputs;  // Null where no gradient is needed.
  std::vector<Signature> outputs;
  Tensors saved;  // Untracked, so that saving an output makes no cycle.
  std::vector<Watch> watches;
  std::function<Tensors(const BackwardContext&)> backward;
  bool released = false;
  std::unique_ptr<Leaf> leaf;
  Record* next_to_delete = nullptr;

  static std::shared_ptr<Record> make();

  // Throws unless `backward` can run and would see what forward saw.
  void check_runnable() const;
  // Calls `backward`, and checks what it returns.
  Tensors run(const Tensors& grads, PendingGrads& pending) const;
  // Drops all that only `backward` needed.
  void release();
};

// The dtype in which gradients are summed at the end of an edge.
DType grad_dtype_at(const Edge& edge);

// Every record that `root` depends on, itself included, newest first.
std::vector<std::shared_ptr<Record>> reachable_from(const std::shared_ptr<Record>& root);

}  // namespace backreel::detail

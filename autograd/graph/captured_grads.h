#pragma once

#include <memory>
#include <unordered_map>

#include "autograd/tape.h"

namespace backreel::detail {

class Capture;

enum class GradUse { read, add, drop };

// Call it before touching a leaf's gradient, without its lock. A capture needs to know, since whether a leaf
// has a gradient is host state, and decides between a store and an add.
void note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use);

// The gradients of the leaves that a captured function touches are further inputs and outputs of it.
class CapturedGrads {
 public:
  static constinit inline thread_local CapturedGrads* of_this_thread = nullptr;

  void note(const std::shared_ptr<Record>& record, GradUse use);

  // For the CPU, after the function has run: gives each leaf unshared handles, and appends them.
  void list_handles_of_leaves(Tensors& handles) const;

  // Capturing runs nothing, so each leaf gets its gradient back. Also follows a failure, so must not
  // allocate.
  void restore_leaves();
  // Takes over the gradients that the function left, under unshared handles, and appends all that it holds.
  void adopt_results(Tensors& handles);

  bool match_capture() const;
  // Fills the static inputs. Returns new handles on the results, which `after_replay` gives the leaves.
  std::vector<LeafGradient> before_replay() const;
  void after_replay(std::vector<LeafGradient> handles) const;

 private:
  struct Use {
    GradUse first;
    LeafGradient statics = {};  // For the earlier gradient, unless the function drops that unread.
    LeafGradient result = {};   // What the function leaves. During capture, the earlier gradient.
  };

  std::unordered_map<std::shared_ptr<Record>, Use> leaves_;
};

// Copies a tensor into a graph's static buffer, unless there is none or the tensor is already in it.
void copy_to_static(const Tensor& buffer, const Tensor& tensor);

}  // namespace backreel::detail

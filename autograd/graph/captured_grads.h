#pragma once

#include <memory>
#include <unordered_map>

#include "autograd/tape.h"

namespace backreel::detail {

class Capture;

enum class GradUse { read, add, drop };

// Call it before touching a leaf's gradient, without its lock. A capture must learn of that, since whether a
// leaf has a gradient is the host's state, and decides between storing one and adding to it.
void note_grad_use(const std::shared_ptr<Record>& leaf, GradUse use);

// The gradients of the leaves that a captured function touches are further inputs and outputs of it.
class CapturedGrads {
 public:
  static constinit inline thread_local CapturedGrads* of_this_thread = nullptr;

  void note(const std::shared_ptr<Record>& record, GradUse use);

  // For the CPU, where the function has run. It gives each leaf handles that nobody else holds, and lists
  // them.
  void list_handles_of_leaves(Tensors& handles) const;

  // Recording runs nothing, so each leaf gets back what it had. This follows a failure too, and so must not
  // allocate.
  void restore_leaves();
  // Takes over the gradients that the function left, with handles that nobody else holds, and lists all.
  void adopt_left(Tensors& handles);

  bool are_as_recorded() const;
  // Fills the slots. It returns new handles on what a replay leaves, for `after_replay` to give away.
  std::vector<LeafGradient> before_replay() const;
  void after_replay(std::vector<LeafGradient> handles) const;

 private:
  struct Use {
    GradUse first;
    LeafGradient slots = {};  // For the earlier gradient, unless the function drops that unseen.
    LeafGradient left = {};   // What the function leaves. While recording, what it found.
  };

  std::unordered_map<std::shared_ptr<Record>, Use> leaves_;
};

// Copies a tensor into the memory that a graph has for it, if there is any and the tensor lies elsewhere.
void fill_slot(const Tensor& slot, const Tensor& tensor);

}  // namespace backreel::detail

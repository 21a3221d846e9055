#pragma once

#include <unordered_map>
#include <vector>

#include "autograd/tape.h"

namespace backreel::detail {

// The tensors of a pass that are used only through slices which cover each element once, like a fused
// projection. Such a gradient needs no zeros and no sums, so the pass assembles it, in place of those rules.
class Partitions {
 public:
  explicit Partitions(const Records& records);

  bool has(const Record& record) const { return !parts_.empty() && parts_.contains(record.sequence); }

  // The place of a record's gradient in the whole, for a kernel to write to. Undefined if it is not a part,
  // has been lent before, or breaks a promise of `allocate_grad`.
  Tensor lend(const Record& record);

  // Puts a part's gradient in its place, where an undefined one stands for zeros. After the last part it
  // returns the whole, unless all were undefined.
  Tensor add(const Record& part, const Tensor& grad);

 private:
  struct Whole {
    size_t parts_left;
    Tensor grad = {};
    bool has_term = false;
  };
  struct Part {
    size_t whole;
    bool is_lent = false;
  };

  Tensor place_of(const Record& part);

  std::vector<Whole> wholes_;
  std::unordered_map<uint64_t, Part> parts_;  // By their records' sequence numbers.
};

}  // namespace backreel::detail

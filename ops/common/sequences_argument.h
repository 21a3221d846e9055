#pragma once

#include "ops/common/index_argument.h"
#include "ops/common/sequences.h"

// How x [B, T, ...] and cu_seqlens cut tokens into sequences.
namespace backreel::detail {

inline int64_t sequence_count(const Tensor& x, const Tensor& cu_seqlens) {
  return cu_seqlens.defined() ? cu_seqlens.numel() - 1 : x.size(0);
}

inline void check_cu_seqlens(const Checks& check, std::string_view role, const Tensor& x,
                             const Tensor& cu_seqlens) {
  if (!cu_seqlens.defined()) return;
  check.that(x.size(0) == 1, "with cu_seqlens B must be 1, but ", role, " is ", about(x));
  check.that(cu_seqlens.dim() == 1 && cu_seqlens.numel() >= (x.size(1) > 0 ? 2 : 1),
             "cu_seqlens must be 1-D and run from 0 to the ", x.size(1), " tokens of ", role, ", but is ",
             about(cu_seqlens));
}

inline void check_sequences(const Checks& check, const Tensor& x, const Tensor& cu_seqlens) {
  check.floating("x", x);
  check.rank("x", x, 3, "[B, T, D]");
  check_cu_seqlens(check, "x", x, cu_seqlens);
}

// The kernels' view, with the tensors that keep it valid. Boundaries on the CPU are checked here.
class SequencesArgument {
 public:
  SequencesArgument(const Checks& check, const Tensor& x, const Tensor& cu_seqlens)
      : boundaries_(check, "cu_seqlens", cu_seqlens, x.device()),
        sequences_{
            .boundaries = boundaries_.host_view(),
            .count = sequence_count(x, cu_seqlens),
            .tokens = x.size(0) * x.size(1),
            .even_length = x.size(1),
            .bad_start = boundaries_.sink("cu_seqlens must start at 0, but starts at {}"),
            .decreasing = boundaries_.sink("cu_seqlens must not decrease, but cu_seqlens[{}] is {} after {}"),
            .bad_end = boundaries_.sink("cu_seqlens must end at the {} tokens, but ends at {}")} {
    if (cu_seqlens.defined() && boundaries_.is_on_host()) {
      for (int64_t i = 0; i <= sequences_.count; ++i) sequences_.check(i);
    }
    sequences_.boundaries = boundaries_.view();
  }

  const Sequences& sequences() const { return sequences_; }

 private:
  IndexArgument boundaries_;
  Sequences sequences_;
};

}  // namespace backreel::detail

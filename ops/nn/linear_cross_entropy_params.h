#pragma once

#include "ops/common/chain_rule.h"
#include "ops/nn/cross_entropy_params.h"

namespace backreel::detail {

// CrossEntropy, and then CrossEntropyGradient in place, for logits [rows, width] that are not needed again.
struct CrossEntropyInPlaceParams {
  DType dtype;
  void* logits;
  Targets targets;
  double* terms;
  void* normalisers;      // Scratch.
  const void* grad_loss;  // Null to leave the logits as they are.
  int64_t grad_loss_stride;
  int64_t rows, width;

  void run_plain(auto backend) const {
    RowParams<CrossEntropy>{{dtype, logits, targets, terms, normalisers}, rows, width}.run(backend);
    if (grad_loss == nullptr) return;
    const CrossEntropyGradient gradient{.dtype = dtype,
                                        .logits = logits,
                                        .targets = targets,
                                        .normalisers = normalisers,
                                        .count = nullptr,
                                        .grad_loss = grad_loss,
                                        .grad_loss_stride = grad_loss_stride,
                                        .grad_logits = logits};
    RowParams<CrossEntropyGradient>{gradient, rows, width}.run(backend);
  }

  void run(Cpu cpu) const { run_plain(cpu); }
  void run(Gpu) const;
};

// A gradient that was summed in the wide type, times a factor, rounded to `dtype`. Zero if either is.
struct ScaleAndRound {
  static constexpr bool kKeepsBits = true;

  DType dtype;

  template <class T>
  struct Apply {
    BACKREEL_HOST_DEVICE T operator()(Wide<T> grad, Wide<T> factor) const {
      return convert<T>(unless_zero(factor, unless_zero(grad, grad * factor)));
    }
  };

  void visit(const auto& body) const {
    visit_float(dtype, [&]<class T>() { body(Apply<T>{}); });
  }
};

}  // namespace backreel::detail

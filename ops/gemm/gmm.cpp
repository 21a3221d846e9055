#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/gmm.h>
#include <backreel/passes.h>

#include "autograd/accumulated_grad.h"
#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/apply.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/elementwise/unary_params.h"
#include "ops/gemm/grouped_gemms.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("gmm");

// Sizes on the host are checked here, and those on a GPU by the kernel. `sizes` must outlive the result.
GroupedGemms gemms_of(const IndexArgument& sizes, int64_t count, int64_t rows, bool allow_tf32) {
  Groups groups{.sizes = sizes.host_view(),
                .count = count,
                .rows = rows,
                .negative_size = sizes.sink("batch_sizes must not be negative, but batch_sizes[{}] is {}"),
                .wrong_total = sizes.sink("batch_sizes must add up to the {} rows of a, but add up to {}")};
  int64_t max_nonempty = std::min(count, rows);
  if (sizes.is_on_host()) {
    int64_t total = 0;
    max_nonempty = 0;
    for (int64_t group = 0; group < count; ++group) {
      total = Groups::add(total, groups.size(group));
      max_nonempty += groups.size(group) > 0 ? 1 : 0;
    }
    groups.check_total(total);
  }
  groups.sizes = sizes.view();
  return {groups, max_nonempty, allow_tf32};
}

// An activation as an epilogue applies it, and as an op of its own for kernels that lack it.
struct ActivationForms {
  FusedActivation fused;
  Tensor (*separate)(const Tensor&);
};

ActivationForms forms_of(Activation activation) {
  switch (activation) {
    case Activation::none: return {Identity{}, nullptr};
    case Activation::relu: return {unary::Relu{}, relu};
    case Activation::squared_relu: return {unary::SquaredRelu{}, squared_relu};
  }
  check.fail("there is no activation number ", static_cast<int>(activation));
}

// An epilogue does not keep its input, so backward has only the output to go by.
template <class Function>
constexpr bool kHasGradientFromOutput = requires { requires Function::kSaves == unary::Saves::output; };

Tensor activation_backward(const FusedActivation& activation, const Tensor& grad, const Tensor& activated) {
  const auto gradient = [&]<class Function>(const Function& function) {
    if constexpr (kHasGradientFromOutput<Function>) {
      Tensor before = reuse_or_allocate(grad);
      map_into(before, UnaryGradient{function, grad.dtype()}, grad, activated);
      return before;
    }
    return grad;
  };
  return std::visit(gradient, activation);
}

// The gradient rule: dgrad is M-grouped like the forward pass, and wgrad is K-grouped.
Tensors gmm_backward(const BackwardContext& context, const GmmOptions& options,
                     const FusedActivation& fused) {
  const Tensor dy = dense(activation_backward(fused, context.grad(), context.saved(3)));
  const Tensor& a = context.saved(0);
  const bool trans_b = options.trans_b;
  const IndexArgument sizes(check, "batch_sizes", context.saved(2), dy.device());
  const GroupedGemms gemms = gemms_of(sizes, context.saved(2).numel(), dy.size(0), options.allow_tf32);
  const auto dgrad = [&] { return gemms.m_grouped(dy, context.saved(1), !trans_b); };
  const auto wgrad = [&] {
    return gemms.k_grouped(trans_b ? dy : a, trans_b ? a : dy, context.grad_dtype(1));
  };
  const Device device = dy.device();
  if (!context.needs(1)) return {dgrad().run(device), {}};
  if (!context.needs(0)) return {{}, wgrad().run(device)};
  PreparedGemm da = dgrad();
  PreparedGemm db = wgrad();
  Tensors grads{da.allocate_out(device), db.allocate_out(device)};
  launch(device, GmmBackwardParams{.da = da.params, .db = db.params});
  return grads;
}

void check_arguments(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, bool trans_b) {
  check.floating("a", a);
  check.alike("a", a, "b", b);
  check.rank("a", a, 2, "[M, K]");
  check.rank("b", b, 3, trans_b ? "[G, N, K]" : "[G, K, N]");
  check.rank("batch_sizes", batch_sizes, 1, "[G]");
  check.that(b.size(0) == batch_sizes.numel(), "b has ", b.size(0), " groups but batch_sizes has ",
             batch_sizes.numel(), " entries (b: ", about(b), ")");
  const char* remedy = trans_b ? "; it would fit without trans_b" : "; it would fit with {.trans_b = true}";
  check.that(a.size(1) == b.size(trans_b ? 2 : 1), "a must be [M, K] and b ",
             trans_b ? "[G, N, K]" : "[G, K, N]", " with one K, but they are ", about(a), " and ", about(b),
             a.size(1) == b.size(trans_b ? 1 : 2) ? remedy : "");
  check.size({a.size(0), b.size(trans_b ? 1 : 2)});
}

}  // namespace

Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options) {
  const Span span(check.op());
  check_arguments(a, b, batch_sizes, options.trans_b);
  notify_scalars(options.trans_b, options.allow_tf32, options.activation);
  const IndexArgument sizes(check, "batch_sizes", batch_sizes, a.device());
  const GroupedGemms gemms = gemms_of(sizes, b.size(0), a.size(0), options.allow_tf32);
  PreparedGemm gemm = gemms.m_grouped(a, b, options.trans_b);
  const ActivationForms activation = forms_of(options.activation);
  const bool has_gradient =
      std::visit([]<class F>(F) { return kHasGradientFromOutput<F>; }, activation.fused);
  const bool fuses = activation.separate != nullptr && gemm.traits_on(a.device()).fuses_activation &&
                     (has_gradient || !(is_tracked(a) || is_tracked(b)));
  if (fuses) gemm.params.activation = activation.fused;
  const Tensor out = gemm.run(a.device());

  const auto backward = [options, fused = gemm.params.activation](const BackwardContext& context) {
    return gmm_backward(context, options, fused);
  };
  const Tensor recorded =
      record(check.op(), {.inputs = {a, b},
                          .outputs = {out},
                          .saved = {keep_for(b, a), keep_for(a, b), batch_sizes, fuses ? out : Tensor{}},
                          .backward = backward})[0];
  return fuses || activation.separate == nullptr ? recorded : activation.separate(recorded);
}

std::string_view gmm_kernel_name(const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                                 const GmmOptions& options) {
  check_arguments(a, b, batch_sizes, options.trans_b);
  const IndexArgument sizes(check, "batch_sizes", batch_sizes, a.device());
  const GroupedGemms gemms = gemms_of(sizes, b.size(0), a.size(0), options.allow_tf32);
  return gemms.m_grouped(a, b, options.trans_b).traits_on(a.device()).name;
}

Tensors passes::gmm_backward(const Tensor& dy, const Tensor& a, const Tensor& b, const Tensor& batch_sizes,
                             const GmmOptions& options, const Needs& needs) {
  check_arguments(a, b, batch_sizes, options.trans_b);
  check.like("dy", dy, {a.size(0), b.size(options.trans_b ? 1 : 2)}, a.dtype(), a.device());
  check.that(options.activation == Activation::none, "the backward pass alone takes no activation");
  const auto backward = [&](const BackwardContext& context) {
    return backreel::gmm_backward(context, options, Identity{});
  };
  return apply_rule(check, {{a, b}, {}, {a, b, batch_sizes, {}}, backward}, {dy}, needs);
}

}  // namespace backreel

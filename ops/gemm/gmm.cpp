#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/gmm.h>

#include "autograd/accumulated_grad.h"
#include "autograd/grad_mode.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/apply.h"
#include "core/tensor/tensor_impl.h"
#include "ops/common/index_argument.h"
#include "ops/elementwise/unary_params.h"
#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matrix_operand.h"

namespace backreel {
namespace {

using namespace detail;
using Order = MatrixOperand::Order;

constexpr Checks check("gmm");

// A GEMM that lacks only its output, with the tensors that it points into.
struct PreparedGemm {
  MatrixOperand left, right;
  Shape out_shape;
  GmmParams params;

  Tensor allocate_out(Device device) {
    const Tensor out = allocate(out_shape, params.out_dtype, device);
    params.out = out.raw_data();
    return out;
  }

  Tensor run(Device device) {
    const Tensor out = allocate_out(device);
    launch(device, params);
    return out;
  }

  GmmTraits traits_on(Device device) const {
    return visit_backend(device, [this](auto backend) { return params.traits(backend); });
  }
};

// The grouped GEMMs over one division of the rows.
class GroupedGemms {
 public:
  GroupedGemms(const Tensor& batch_sizes, const Tensor& rows, bool allow_tf32)
      : sizes_(check, "batch_sizes", batch_sizes, rows.device()),
        groups_{.sizes = sizes_.host_view(),
                .count = batch_sizes.numel(),
                .rows = rows.size(0),
                .negative_size = sizes_.sink("batch_sizes must not be negative, but batch_sizes[{}] is {}"),
                .wrong_total = sizes_.sink("batch_sizes must add up to the {} rows of a, but add up to {}")},
        allow_tf32_(allow_tf32) {
    if (sizes_.is_on_host()) {
      int64_t total = 0;
      max_nonempty_groups_ = 0;
      for (int64_t group = 0; group < groups_.count; ++group) {
        total = Groups::add(total, groups_.size(group));
        max_nonempty_groups_ += groups_.size(group) > 0 ? 1 : 0;
      }
      groups_.check_total(total);
    }
    groups_.sizes = sizes_.view();
  }

  // Each group's rows times its own matrix.
  PreparedGemm m_grouped(const Tensor& rows, const Tensor& matrices, bool transpose_matrices) const {
    const int64_t n = matrices.size(transpose_matrices ? 1 : 2);
    const MatrixOperand left(rows, Order::row_major);
    const MatrixOperand right(matrices);
    touches_only(matrices, max_nonempty_groups_ * n * rows.size(1));
    check.size({groups_.rows, n});
    return {left, right, Shape{groups_.rows, n},
            GmmParams{.grouping = Grouping::m,
                      .dtype = rows.dtype(),
                      .out_dtype = rows.dtype(),
                      .allow_tf32 = allow_tf32_,
                      .groups = groups_,
                      .a = left.view(),
                      .b = transpose_matrices ? right.transposed_view() : right.view(),
                      .out = nullptr,
                      .m = 0,
                      .n = n,
                      .k = rows.size(1)}};
  }

  // For each group, the transpose of its rows of `a` times its rows of `b`.
  PreparedGemm k_grouped(const Tensor& a, const Tensor& b, DType out_dtype) const {
    const MatrixOperand left(a, Order::row_major);
    const MatrixOperand right(b, Order::row_major);
    return {left, right, Shape{groups_.count, a.size(1), b.size(1)},
            GmmParams{.grouping = Grouping::k,
                      .dtype = a.dtype(),
                      .out_dtype = out_dtype,
                      .allow_tf32 = allow_tf32_,
                      .groups = groups_,
                      .a = left.transposed_view(),
                      .b = right.view(),
                      .out = nullptr,
                      .m = a.size(1),
                      .n = b.size(1),
                      .k = 0}};
  }

 private:
  IndexArgument sizes_;
  Groups groups_;
  bool allow_tf32_;
  int64_t max_nonempty_groups_ = std::min(groups_.count, groups_.rows);
};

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
  const GroupedGemms gemms(context.saved(2), dy, options.allow_tf32);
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
}

}  // namespace

Tensor gmm(const Tensor& a, const Tensor& b, const Tensor& batch_sizes, const GmmOptions& options) {
  const Span span(check.op());
  check_arguments(a, b, batch_sizes, options.trans_b);
  notify_scalars(options.trans_b, options.allow_tf32, options.activation);
  const GroupedGemms gemms(batch_sizes, a, options.allow_tf32);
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
  const GroupedGemms gemms(batch_sizes, a, options.allow_tf32);
  return gemms.m_grouped(a, b, options.trans_b).traits_on(a.device()).name;
}

}  // namespace backreel

#include <backreel/attention.h>
#include <backreel/autograd.h>
#include <backreel/passes.h>
#include <backreel/threads.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "autograd/accumulated_grad.h"
#include "autograd/apply_rule.h"
#include "autograd/grad_mode.h"
#include "autograd/tape.h"
#include "core/profiler/span.h"
#include "core/runtime/backends.h"
#include "core/tensor/layout.h"
#include "core/tensor/tensor_impl.h"
#include "ops/attention/operands.h"
#include "ops/attention/sparse_attention_params.h"
#include "ops/common/aligned_rows.h"
#include "ops/common/index_argument.h"
#include "ops/common/kernel_override.h"
#include "ops/common/rows.h"
#include "ops/indexing/gather_params.h"

namespace backreel {
namespace {

using namespace detail;

constexpr Checks check("sparse_attention");

// Whether v, laid out by `part`, is the first columns of k, laid out from the same place by `whole`. An axis
// of size 1 may have any stride.
bool is_prefix(const Tensor& v, const Shape& part, const Tensor& k, const Shape& whole) {
  for (int axis = 0; axis < 4; ++axis) {
    if (v.size(axis) > 1 && part[axis] != whole[axis]) return false;
  }
  return v.size(3) <= k.size(3);
}

// A v that lies in k moves with it, so that the choice of a kernel does not depend on k's alignment.
Tensor aligned_values(const Tensor& v, const Tensor& k, const Tensor& aligned_k) {
  const bool lies_in_k = v.raw_data() == k.raw_data() && is_prefix(v, v.strides(), k, k.strides());
  return with_aligned_rows(lies_in_k ? view_of(aligned_k, v.shape(), aligned_k.strides()) : v);
}

// The kernels' params, with the tensors that keep them valid.
class Arguments {
 public:
  Arguments(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices, double scale,
            const Tensor& out, const Tensor& statistics)
      : q_(with_aligned_rows(q)),
        k_(with_aligned_rows(k)),
        v_(aligned_values(v, k, k_)),
        indices_(check, "indices", indices, q.device()),
        params_{.dtype = q.dtype(),
                .q = Heads::of(q_),
                .k = Heads::of(k_),
                .v = Heads::of(v_),
                .out = Heads::of(out),
                .statistics = data_or_null(statistics),
                .batch = q.size(0),
                .queries = q.size(1),
                .keys = k.size(1),
                .heads = q.size(2),
                .groups = k.size(2),
                .width = q.size(3),
                .value_width = v.size(3),
                .scale = scale,
                .count = indices.size(3),
                .indices = indices_.view(),
                .groups_share_lists = indices.size(2) == 1,
                .bad_index = indices_.sink("indices must be from -1 to {}, but element {} is {}")} {}

  const SparseAttentionParams& params() const { return params_; }

  // Those on a GPU are left to the kernel.
  void check_host_indices(int64_t count) const {
    if (!indices_.is_on_host()) return;
    SparseAttentionParams on_host = params_;
    on_host.indices = indices_.host_view();
    for (int64_t i = 0; i < count; ++i) on_host.check(i);
  }

 private:
  Tensor q_, k_, v_;
  IndexArgument indices_;
  SparseAttentionParams params_;
};

// Whether v's gradient would only be added to the first columns of k's.
bool is_prefix_on_tape(const Tensor& v, const Tensor& k) {
  if (!is_tracked(v) || !is_tracked(k)) return false;
  const ViewInfo part = view_info_of(v);
  const ViewInfo whole = view_info_of(k);
  return part.base.record == whole.base.record && part.base.output == whole.base.output &&
         part.offset == whole.offset && is_prefix(v, part.strides, k, whole.strides);
}

DType term_dtype(const Tensor& like) {
  return like.device().is_cuda() && like.dtype() == bf16 ? bf16 : wide_dtype(like.dtype());
}

// The gradient of k or v, summed by key from one chunk's terms after another.
class KeyGradient {
 public:
  KeyGradient(const Tensor& like, int64_t max_pairs)
      : sum_(filled(like.shape(), wide_dtype(like.dtype()), like.device(), 0)),
        terms_(allocate({max_pairs, like.size(3)}, term_dtype(like), like.device())) {}

  void* terms() const { return terms_.raw_data(); }
  const Tensor& sum() const { return sum_; }

  void add_terms(const SparseAttentionBackwardParams& chunk) const {
    const BoundedIndices rows{{chunk.destinations, true}, sum_.numel() / sum_.size(3), {}};
    launch(sum_.device(), ScatterAddParams{.dtype = terms_.dtype(),
                                           .map = {1, chunk.pairs(), sum_.size(3), rows, false},
                                           .gathered = terms(),
                                           .table_dtype = sum_.dtype(),
                                           .table = sum_.raw_data(),
                                           .distinct = false,
                                           .has_padding = true});
  }

 private:
  Tensor sum_, terms_;
};

// On a GPU each chunk costs a pass over the sums of the keys that it lists. The CPU's terms stay in its
// cache.
int64_t lists_per_chunk(const SparseAttentionParams& params, bool folds_dv, const Tensor& like) {
  constexpr int64_t kSortBytes = 48;
  constexpr int64_t kWave = 132;  // An H100's SMs. The GPU's own count would make the order of the sums vary.
  const bool is_cpu = like.device().is_cpu();
  const auto bytes = [](int64_t elements, DType dtype) {
    return elements * static_cast<int64_t>(element_size(dtype));
  };
  const int64_t pair_bytes =
      bytes(params.width + (folds_dv ? 0 : params.value_width), term_dtype(like)) + kSortBytes;
  // At most what any GPU kernel keeps of P and dS, with its padding.
  const int64_t weights =
      is_cpu ? 0 : 2 * round_up(params.heads_per_group(), 64) * round_up(params.count, 64);
  const int64_t budget = kernel_override.chunk_bytes.value_or(int64_t{is_cpu ? 16 : 2560} << 20);
  const int64_t lists = budget / ((params.count * pair_bytes) + bytes(weights, wide_dtype(params.dtype)));
  // A list is one thread's task. The CPU adds up terms in the order of the pairs, whatever the chunks.
  if (is_cpu) return std::min(std::max<int64_t>(lists, num_threads()), params.lists());
  return std::clamp<int64_t>(lists < kWave ? lists : lists / kWave * kWave, 1, params.lists());
}

Tensors sparse_attention_backward(const BackwardContext& context, double scale, bool folds_dv) {
  const Tensor& q = context.saved(0);
  const Tensor& k = context.saved(1);
  const Tensor& v = context.saved(2);
  const Tensor& indices = context.saved(3);
  const Tensor& out = context.saved(4);
  if (out.numel() == 0 || k.numel() == 0 || indices.numel() == 0) {
    const auto zeros = [](const Tensor& x) { return filled(x.shape(), x.dtype(), x.device(), 0); };
    return {zeros(q), zeros(k), zeros(v)};
  }
  const Arguments arguments(q, k, v, indices, scale, out, context.saved(5));
  const SparseAttentionParams& forward = arguments.params();
  const int64_t lists = lists_per_chunk(forward, folds_dv, q);
  const Tensor dy = with_aligned_rows(context.grad());
  const Tensor dq = allocate_grad(context, 0, q);
  const Tensor destinations = allocate({lists * forward.count}, i64, q.device());
  std::optional<KeyGradient> dk;
  std::optional<KeyGradient> dv;
  if (context.needs(1)) dk.emplace(k, destinations.numel());
  if (context.needs(2)) dv.emplace(v, destinations.numel());

  for (int64_t first = 0; first < forward.lists(); first += lists) {
    const SparseAttentionBackwardParams chunk{.forward = forward,
                                              .lists = {first, std::min(first + lists, forward.lists())},
                                              .dy = Heads::of(dy),
                                              .dq = Heads::of(dq),
                                              .dk_terms = dk ? dk->terms() : nullptr,
                                              .dv_terms = dv ? dv->terms() : nullptr,
                                              .folds_dv = folds_dv,
                                              .destinations = static_cast<int64_t*>(destinations.raw_data())};
    launch(q.device(), chunk);
    if (dk) dk->add_terms(chunk);
    if (dv) dv->add_terms(chunk);
  }
  const auto result = [&](const std::optional<KeyGradient>& gradient, size_t input) {
    return gradient ? dense(gradient->sum(), accumulation_dtype(context, input)) : Tensor{};
  };
  return {dq, result(dk, 1), result(dv, 2)};
}

Shape statistics_shape(const Tensor& q) { return with_size(q.shape(), 3, 2); }

ScoreOperands checked_operands(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                               const SparseAttentionOptions& options) {
  check_operands(check, q, k, v);
  check.rank("indices", indices, 4, "[B, T, G, count]");
  check.that(indices.size(0) == q.size(0) && indices.size(1) == q.size(1) &&
                 (indices.size(2) == k.size(2) || indices.size(2) == 1),
             "indices must be [B, T, G, count] or [B, T, 1, count] for q ", about(q), " and k ", about(k),
             ", but is ", about(indices));
  check.that(std::max(k.size(1), indices.size(3)) <= std::numeric_limits<int32_t>::max(),
             "S and count must be below 2^31, but k is ", about(k), " and indices is ", about(indices));
  return with_positive_scale(check, q, k, options.scale);
}

// The result and its statistics.
Tensors forward(const ScoreOperands& operands, const Tensor& v, const Tensor& indices, bool keeps) {
  const auto& [q, k, scale] = operands;
  const Shape shape = with_size(q.shape(), 3, v.size(3));
  check.size(shape);
  const Tensor out = allocate_like(q, shape);
  const Tensor statistics =
      keeps && out.numel() > 0 ? allocate(statistics_shape(q), wide_dtype(q.dtype()), q.device()) : Tensor{};
  const Arguments arguments(q, k, v, indices, scale, out, statistics);
  arguments.check_host_indices(indices.numel());
  if (out.numel() > 0) launch(q.device(), arguments.params());
  return {out, statistics};
}

Recording recording(const ScoreOperands& operands, const Tensor& v, const Tensor& indices, const Tensors& out,
                    bool folds_dv) {
  const auto backward = [scale = operands.scale, folds_dv](const BackwardContext& context) {
    return sparse_attention_backward(context, scale, folds_dv);
  };
  return {.inputs = {operands.q, operands.k, folds_dv ? Tensor{} : v},
          .outputs = {out[0]},
          .saved = {operands.q, operands.k, v, indices, out[0], out[1]},
          .backward = backward};
}

}  // namespace

Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                        const SparseAttentionOptions& options) {
  const Span span(check.op());
  const ScoreOperands operands = checked_operands(q, k, v, indices, options);
  const Tensors out = forward(operands, v, indices, is_tracked(q) || is_tracked(k) || is_tracked(v));
  return record(check.op(), recording(operands, v, indices, out, is_prefix_on_tape(v, operands.k)))[0];
}

Tensors passes::sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                                 const SparseAttentionOptions& options, bool keeps) {
  const Span span(check.op());
  const NoGrad no_grad;
  return forward(checked_operands(q, k, v, indices, options), v, indices, keeps);
}

Tensors passes::sparse_attention_backward(const Tensor& dy, const Tensor& y, const Tensor& statistics,
                                          const Tensor& q, const Tensor& k, const Tensor& v,
                                          const Tensor& indices, const SparseAttentionOptions& options,
                                          bool folds_dv, const Needs& needs) {
  const NoGrad no_grad;
  const ScoreOperands operands = checked_operands(q, k, v, indices, options);
  check_results(check, q, v, dy, y);
  if (y.numel() > 0) {
    check.like("statistics", statistics, statistics_shape(q), wide_dtype(q.dtype()), q.device());
  }
  check.that(!folds_dv || v.size(3) <= k.size(3), "v cannot be the first columns of k: they are ", about(v),
             " and ", about(k));
  const Recording call = recording(operands, v, indices, {aligned(y), aligned(statistics)}, folds_dv);
  return with_given_scale(apply_rule(check, call, {dy}, needs), q, k, options.scale);
}

}  // namespace backreel

#include <backreel/autograd.h>
#include <backreel/elementwise.h>
#include <backreel/indexer.h>
#include <backreel/reductions.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "autograd/accumulated_grad.h"
#include "core/profiler/span.h"
#include "core/tensor/apply.h"
#include "core/tensor/layout.h"
#include "ops/common/aligned_rows.h"
#include "ops/common/kernel_override.h"
#include "ops/elementwise/unary_params.h"
#include "ops/gemm/gemm.h"
#include "ops/topk/indexer_chunks.h"
#include "ops/topk/indexer_params.h"
#include "ops/topk/windows_argument.h"

namespace backreel {
namespace {

using namespace detail;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kMaxI32 = std::numeric_limits<int32_t>::max();

int64_t bytes_of(DType dtype) { return static_cast<int64_t>(element_size(dtype)); }

// With the allocator's rounding.
int64_t allocated(int64_t elements, DType dtype) {
  return static_cast<int64_t>(CachingAllocator::size_class(elements * element_size(dtype)));
}

void check_operands(const Checks& check, const Tensor& q, const Tensor& k, const Tensor& weights) {
  check.floating("q", q);
  check.alike("q", q, "k", k);
  check.parameter("q", q, "weights", weights);
  check.rank("q", q, 4, "[B, T, H, D]");
  check.rank("k", k, 3, "[B, S, D]");
  check.that(k.size(0) == q.size(0) && k.size(2) == q.size(3),
             "q must be [B, T, H, D] and k [B, S, D], but they are ", about(q), " and ", about(k));
  check.that(weights.shape() == without_axis(q.shape(), 3), "weights must be [B, T, H] for q ", about(q),
             ", but is ", about(weights));
}

// Launches the kernel on chunks of queries. B, T and S are above 0.
class Scorer {
 public:
  Scorer(const Tensor& q, const Tensor& k, const Tensor& weights) : q_(q), k_(k), weights_(weights) {
    if (q.numel() == 0) {
      // The kernels need a head and a feature. Zeros give the same scores.
      const Tensor zero = filled({}, q.dtype(), q.device(), 0);
      q_ = zero.expand({q.size(0), q.size(1), std::max<int64_t>(q.size(2), 1), 1});
      k_ = zero.expand({k.size(0), k.size(1), 1});
      if (weights.numel() == 0) weights_ = q_.squeeze(3);
    }
    key_copy_bytes_ = has_aligned_rows(k_) ? 0 : allocated(k_.numel(), k.dtype());
    k_ = with_aligned_rows(k_.detach()).unsqueeze(2);
  }

  int64_t key_copy_bytes() const { return key_copy_bytes_; }

  // For a chunk's scores, and the copies of its weights and queries.
  int64_t chunk_bytes(int64_t rows, int64_t pitch) const {
    const DType wide = wide_dtype(q_.dtype());
    const int64_t heads = rows * q_.size(2);
    return allocated(rows * pitch, wide) + allocated(heads, wide) +
           (has_aligned_rows(q_) ? 0 : allocated(heads * q_.size(3), q_.dtype()));
  }

  // The scores and the bounds start at the chunk's first row.
  void score(const QueryChunk& chunk, const Tensor& scores, int64_t pitch, IndexView starts = {},
             IndexView ends = {}) const {
    const Tensor q = with_aligned_rows(chunk.of(q_));
    const Tensor weights = dense(chunk.of(weights_), scores.dtype());
    launch(q.device(), IndexerParams{.dtype = q.dtype(),
                                     .q = Heads::of(q),
                                     .k = Heads::of(chunk.batches_of(k_)),
                                     .weights = weights.raw_data(),
                                     .batch = q.size(0),
                                     .queries = q.size(1),
                                     .keys = k_.size(1),
                                     .heads = q.size(2),
                                     .width = q.size(3),
                                     .starts = starts,
                                     .ends = ends,
                                     .scores = scores.raw_data(),
                                     .scores_stride = pitch});
  }

 private:
  Tensor q_, k_, weights_;
  int64_t key_copy_bytes_;
};

// The most rows whose scratch memory fits the device's budget, which may be none.
int64_t rows_per_chunk(const Scorer& scorer, int64_t rows, int64_t pitch, Device device) {
  constexpr int64_t kCpuBytes = 8 * kMiB;  // The scores stay in its cache.
  constexpr int64_t kGpuBytes = 512 * kMiB;
  constexpr int64_t kMinGpuBytes = 32 * kMiB;
  constexpr int64_t kTopKBytes = 64'000'000;  // The most that top-k's GPU kernels take.
  // The two bounds may have been copied too. Where the copies leave no room, tiny chunks would only be slow.
  const int64_t room = kGpuBytes - kTopKBytes - scorer.key_copy_bytes() - (2 * allocated(rows, i64));
  const int64_t budget =
      kernel_override.chunk_bytes.value_or(device.is_cpu() ? kCpuBytes : std::max(room, kMinGpuBytes));
  return partition_point(0, std::min(rows, budget / pitch),
                         [&](int64_t fewer) { return scorer.chunk_bytes(fewer + 1, pitch) <= budget; });
}

IndexView from_row(const IndexArgument& bounds, int64_t row) {
  const IndexView all = bounds.view();
  if (all.data == nullptr) return all;
  return {static_cast<const char*>(all.data) + (row * bytes_of(all.is_64_bit ? i64 : i32)), all.is_64_bit};
}

// How backward cuts the [B, T, H, S] dot products into tiles, and the dtype of its GEMMs' operands.
struct BackwardTiles {
  static BackwardTiles of(const Tensor& q, const Tensor& k) {
    // f16 has the range for neither small gradients nor small dot products. The CPU multiplies in f32 anyway.
    const bool has_tensor_cores =
        q.device().is_cuda() ? may_take_tuned_kernel() : kernel_override.choice == KernelChoice::tuned;
    const DType dtype = q.dtype() == bf16 && has_tensor_cores ? bf16 : wide_dtype(q.dtype());
    const int64_t budget = kernel_override.chunk_bytes.value_or((q.device().is_cpu() ? 8 : 512) * kMiB);
    const int64_t elements = std::max<int64_t>(budget / bytes_of(dtype), 1);

    // In a square tile both sums, over its keys and over its heads, are long beside their results.
    const auto side = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::sqrt(elements))));
    const int64_t key_step = even_step(k.size(1), side, 8);
    // A head also has a few rows as wide as q's, some of them in f32.
    const int64_t max_rows = elements / ((q.size(2) + 1) * (key_step + (8 * q.size(3))));
    // A GEMM's result is dense, which some keys of several batch rows are not.
    const bool cuts_keys = key_step < k.size(1);
    return {dtype, {q.size(0), q.size(1), cuts_keys ? std::min(max_rows, q.size(1)) : max_rows}, key_step};
  }

  DType dtype;
  QueryChunks chunks;
  int64_t key_step;
};

// With G = dscores where q k^T is positive, and U = G k: dq = weights * U, dweights = q . U, and
// dk = G^T (weights * q). It writes dq and dweights, and adds to dk, where each is defined.
void form_gradients(const BackwardContext& context, const Tensor& dq, const Tensor& dk,
                    const Tensor& dweights) {
  const Tensor& q = context.saved(0);
  const Tensor& k = context.saved(1);
  const Tensor& weights = context.saved(2);
  const DType wide = wide_dtype(q.dtype());
  const BackwardTiles tiles = BackwardTiles::of(q, k);
  // Always a copy, since cuBLAS orders its sums by its operands' alignment.
  const auto operand = [&](const Tensor& x) { return copy_of(x, tiles.dtype, x.device()); };
  const auto as_matrices = [](const Tensor& x) { return x.reshape({x.size(0), -1, x.size(3)}); };
  const Tensor all_keys = operand(k);
  const Tensor buffer = allocate_like(all_keys, {tiles.chunks.largest() * q.size(2) * tiles.key_step});
  tiles.chunks.for_each([&](const QueryChunk& chunk) {
    const Tensor queries = operand(chunk.of(q));
    const Tensor wide_queries = dense(queries, wide);
    const Tensor factors = dense(chunk.of(weights), wide).unsqueeze(3);
    const Tensor weighted = dk.defined() ? operand(factors * wide_queries) : Tensor{};
    const Tensor u = dq.defined() || dweights.defined() ? allocate_like(factors, queries.shape()) : Tensor{};
    for (int64_t first = 0; first < k.size(1); first += tiles.key_step) {
      const int64_t count = std::min(tiles.key_step, k.size(1) - first);
      const Tensor keys = narrow(chunk.batches_of(all_keys), 1, first, count);
      const Tensor dscores =
          dense(transposed(narrow(chunk.of(context.grad()), 2, first, count)), tiles.dtype);
      const Shape shape = with_size(queries.shape(), 3, count);
      const Tensor g = view_of(buffer, shape, dense_strides(shape));
      gemm_into(g, as_matrices(queries), transposed(keys));
      map_into(g, UnaryGradient{unary::Relu{}, tiles.dtype}, dscores, g);
      if (u.defined()) gemm_into(u, as_matrices(g), keys, first > 0 ? u : Tensor{});
      if (dk.defined()) {
        const Tensor total = narrow(chunk.batches_of(dk), 1, first, count);
        gemm_into(total, transposed(as_matrices(g)), as_matrices(weighted), total);
      }
    }
    if (dq.defined()) copy_into(chunk.of(dq), factors * u);
    if (dweights.defined()) copy_into(chunk.of(dweights), sum(wide_queries * u, 3));
  });
}

Tensors indexer_backward(const BackwardContext& context) {
  const Tensor& q = context.saved(0);
  Tensors grads(3);
  for (size_t input = 0; input < grads.size(); ++input) {
    if (!context.needs(input)) continue;
    const DType dtype = input == 1 ? wide_dtype(q.dtype()) : accumulation_dtype(context, input);
    grads[input] = filled(context.shape(input), dtype, q.device(), 0);
  }
  if (q.numel() > 0 && context.saved(1).numel() > 0) form_gradients(context, grads[0], grads[1], grads[2]);
  if (context.needs(1)) grads[1] = dense(grads[1], accumulation_dtype(context, 1));
  return grads;
}

}  // namespace

Tensor indexer_scores(const Tensor& q, const Tensor& k, const Tensor& weights) {
  constexpr Checks check("indexer_scores");
  const Span span(check.op());
  check_operands(check, q, k, weights);
  const Shape shape{q.size(0), q.size(1), k.size(1), 1};
  check.size(shape);
  const Tensor scores = allocate(shape, wide_dtype(q.dtype()), q.device());
  if (scores.numel() > 0) {
    const Scorer scorer(q, k, weights);
    // More rows at once could take another kernel than indexer_topk's chunks do.
    QueryChunks(shape[0], shape[1], kMaxI32).for_each([&](const QueryChunk& chunk) {
      scorer.score(chunk, chunk.of(scores), shape[2]);
    });
  }
  return record(check.op(), {.inputs = {q, k, weights},
                             .outputs = {scores},
                             .saved = {q, k, weights},
                             .backward = indexer_backward})[0];
}

Tensor indexer_topk(const Tensor& q, const Tensor& k, const Tensor& weights, const Tensor& starts,
                    const Tensor& ends, int64_t count) {
  constexpr Checks check("indexer_topk");
  const Span span(check.op());
  check_operands(check, q, k, weights);
  check.that(count >= 0, "count must be 0 or more, but is ", count);
  check.that(k.size(1) - 1 <= kMaxI32, "positions are i32, so S must be at most 2^31, but k is ", about(k));
  const WindowsArgument windows = WindowsArgument::of(check, "q", q, starts, ends);
  const int64_t batch = q.size(0);
  const int64_t queries = q.size(1);
  const Shape shape{batch, queries, 1, count};
  check.size(shape);
  if (element_count(shape) == 0 || k.size(1) == 0) return filled(shape, i32, q.device(), -1);

  constexpr int64_t kLineBytes = 128;
  const DType wide = wide_dtype(q.dtype());
  const int64_t pitch = round_up(k.size(1), kLineBytes / bytes_of(wide));
  const Scorer scorer(q, k, weights);
  const QueryChunks chunks(batch, queries, rows_per_chunk(scorer, batch * queries, pitch, q.device()));
  Tensor out = allocate(shape, i32, q.device());
  const Tensor scores = allocate({chunks.largest(), pitch}, wide, q.device());
  chunks.for_each([&](const QueryChunk& chunk) {
    const int64_t first = (chunk.batches.begin * queries) + chunk.queries.begin;
    const IndexView chunk_starts = from_row(windows.starts, first);
    const IndexView chunk_ends = from_row(windows.ends, first);
    scorer.score(chunk, scores, pitch, chunk_starts, chunk_ends);
    launch(q.device(), TopKParams{.dtype = wide,
                                  .scores = scores.raw_data(),
                                  .outer = chunk.batches.size() * chunk.queries.size(),
                                  .length = k.size(1),
                                  .inner = 1,
                                  .outer_stride = pitch,
                                  .starts = chunk_starts,
                                  .ends = chunk_ends,
                                  .k = count,
                                  .out_dtype = i32,
                                  .out = chunk.of(out).raw_data(),
                                  .k_is_last_axis = true});
  });
  return out;
}

}  // namespace backreel

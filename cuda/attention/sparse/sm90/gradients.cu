#include "core/kernels/visit_dtype.h"
#include "cuda/attention/sparse/sm90/gather.cuh"
#include "cuda/attention/sparse/sm90/weights.h"

// The second kernel of sparse attention's backward on sm_90a. An item is a third of a query's columns, for
// all its heads, and each of three warpgroups has 64 of those. They are the rows of its GEMMs, so the results
// come out transposed. For each tile of keys:
//
//   terms^T = scale Q^T dS + dY^T P,    dQ^T += K^T dS^T
namespace backreel::detail::gpu {
namespace {

using namespace attention_sm90;

constexpr int kKeys = SparseWeights::kTileKeys, kStages = 3;
constexpr int kWarpgroups = 3, kItemColumns = kWarpgroups * kBoxColumns;
constexpr int kParts = kLatentBoxes / kWarpgroups;
using State = PipelineState<kStages>;

struct GradientsArguments : SparseArguments {
  CUtensorMap terms_map;  // For 16-bit terms.
  void* terms;
  int terms_width;  // 0 if they are not wanted.
  float scale;
  Heads dy, dq;
  SparseWeights weights;
  // A launch gives dq and dk's terms, dv's, or all with the terms added together.
  bool uses_ds, uses_p;

  __device__ int first_box(uint32_t item) const { return item % kParts * kWarpgroups; }
};

template <class T, int Heads>
struct GradientsShared {
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupThreads;
  using HeadRows = Boxes<T, Heads, kItemColumns>;

  struct Tile {
    Boxes<T, kKeys, Heads> ds, p;
    Boxes<T, kKeys, kItemColumns> keys;  // The terms go out through here.
  };
  // An item's first two stages hold its rows of q and dy.
  union Stage {
    Tile tile;
    HeadRows heads;
  };

  Stage stages[kStages];
  HeadRows dy;  // And dQ goes out through here.
  Pipeline<kStages> pipeline;

  __device__ auto& heads_in(State state) { return stages[state.stage()].heads; }
  __device__ auto& keys_in(State state) { return stages[state.stage()].tile.keys; }
};

template <class T, int Heads>
__device__ __forceinline__ void produce(const GradientsArguments& arguments,
                                        GradientsShared<T, Heads>& shared) {
  RowGatherer<T, GradientsShared<T, Heads>> gatherer(arguments, shared);
  const int plane = uniform_warp_index() % kWarpgroupWarps;  // Of the weights, which this warp loads.
  for (uint32_t item = blockIdx.x; item < arguments.items; item += gridDim.x) {
    const int first_box = arguments.first_box(item);
    gatherer.template load_heads<Heads>(arguments.params.q, item, 0, first_box, kLatentBoxes);
    gatherer.template load_heads<Heads>(arguments.dy, item, 0, first_box, kValueBoxes);
    const auto load_weights = [&](int slot, State state, ptx::Mbarrier& full) {
      constexpr int kBytes = SparseWeights::kTileBytes;
      if (plane >= 2 * Heads / kTileHeads || !ptx::elect_one()) return;
      full.expect_tx(kBytes);
      ptx::bulk_load(reinterpret_cast<std::byte*>(&shared.stages[state.stage()]) + (plane * kBytes),
                     arguments.weights.plane(item / kParts, plane) + (slot * SparseWeights::kRowBytes),
                     kBytes, full);
    };
    // Unlike the other two kernels, this one measures faster when its keys pass through L1.
    gatherer.template load_keys<kKeys, true>(item, arguments.length_of(item), first_box, load_weights);
  }
}

template <class T, int Heads>
class GradientsConsumer {
 public:
  __device__ GradientsConsumer(const GradientsArguments& arguments, GradientsShared<T, Heads>& shared,
                               int warpgroup)
      : arguments_(arguments), shared_(shared), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    for (uint32_t item = blockIdx.x; item < arguments_.items; item += gridDim.x) {
      const int length = arguments_.length_of(item);
      take_heads();
      QueryGradient dq = {};
      // A branch between wgmmas would make ptxas serialise them.
      const bool uses_p = arguments_.uses_p && box(item) < kValueBoxes;
      if (!arguments_.uses_ds) {
        mainloop<false, true>(item, length, dq);
        continue;
      }
      uses_p ? mainloop<true, true>(item, length, dq) : mainloop<true, false>(item, length, dq);
      store_dq(item, dq);
    }
  }

 private:
  using QueryGradient = Accumulator<kStep, Heads>;
  static constexpr int kHeadSlices = Heads / kStep;
  static constexpr bool kIsBiased = kProbabilityBias<T> != 0;

  __device__ int box(uint32_t item) const { return arguments_.first_box(item) + warpgroup_; }
  __device__ float scale() const { return arguments_.scale; }

  __device__ auto& wait_for_stage() {
    shared_.pipeline.consumer_wait(state_);
    return shared_.stages[state_.stage()];
  }

  __device__ __forceinline__ void release(const auto&... first) {
    ptx::fence_proxy_async();
    release_stage(shared_.pipeline.empty_barrier(state_), warpgroup_, first...);
    state_.advance();
  }

  __device__ __forceinline__ void take_heads() {
    const uint32_t q = wait_for_stage().heads.address(warpgroup_);
#pragma unroll
    for (int i = 0; i < kHeadSlices; ++i) {
      q_.slices[i] = ptx::ldmatrix<true>(transposed_fragment_address(q, i));
    }
    release();

    const auto* const from = reinterpret_cast<const uint4*>(wait_for_stage().heads.boxes[warpgroup_]);
    auto* const to = reinterpret_cast<uint4*>(shared_.dy.boxes[warpgroup_]);
#pragma unroll
    for (int i = 0; i < kHeadSlices; ++i) {
      const int chunk = (i * kWarpgroupThreads) + (threadIdx.x % kWarpgroupThreads);
      to[chunk] = from[chunk];
    }
    release();
  }

  template <bool UsesDs, bool UsesP>
  __device__ __forceinline__ void mainloop(uint32_t item, int length, QueryGradient& dq) {
    for (int slot = 0; slot < length; slot += kKeys) {
      const auto& stage = wait_for_stage().tile;
      ptx::fence_proxy_async();
      Accumulator<kStep, kKeys> terms;
      if constexpr (UsesDs) {
        ptx::wgmma_group<kKeys, kHeadSlices>(terms.values, q_, stage.ds.along_width(), 0, false);
        ptx::wgmma_group<Heads, kKeys / kStep>(dq.values, stage.keys.along_rows(warpgroup_),
                                               stage.ds.along_rows(), 0, true);
        ptx::wgmma_wait_for<kKeys, 1>(terms.values);
        terms.scale_rows({scale(), scale()});
      }
      if constexpr (UsesP) {
        if constexpr (UsesDs && kIsBiased) terms.scale_rows({1 / kUnbias<T>, 1 / kUnbias<T>});
        ptx::wgmma_group<kKeys, kHeadSlices>(terms.values, shared_.dy.along_rows(warpgroup_),
                                             stage.p.along_width(), 0, UsesDs);
      }
      ptx::wgmma_wait_for<kKeys>(terms.values);
      ptx::pin<Heads>(dq.values);
      if constexpr (UsesP && kIsBiased) terms.scale_rows({kUnbias<T>, kUnbias<T>});
      store_terms(item, slot, terms);
    }
  }

  // And releases the stage.
  __device__ __forceinline__ void store_terms(uint32_t item, int slot, Accumulator<kStep, kKeys>& terms) {
    const uint32_t list = item / kParts;
    const int column = box(item) * kBoxColumns;
    if constexpr (std::is_same_v<GpuTerm<T>, float>) {
      release();
      if (column >= arguments_.terms_width) return;
      const int slots = static_cast<int>(arguments_.params.count) - slot - terms.column(0);
      float* const first =
          static_cast<float*>(arguments_.terms) + column + (warp_in_warpgroup() * kStep) + terms.row(0) +
          (((list * arguments_.params.count) + slot + terms.column(0)) * arguments_.terms_width);
      terms.for_each_pair([&](int i, int j, const float* two) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          if ((8 * j) + e < slots) first[(((8 * j) + e) * arguments_.terms_width) + (8 * i)] = two[e];
        }
      });
    } else {
      const auto& staging = shared_.keys_in(state_);
      sync_warpgroup(warpgroup_);  // All have read what the terms overwrite.
      store_transposed(staging.address(warpgroup_), rounded<T>(terms));
      release([&] {
        if (column >= arguments_.terms_width) return;
        ptx::tma_store(arguments_.terms_map, tma_coordinates(slot, column, list), staging.boxes[warpgroup_]);
        ptx::tma_store_commit();
        ptx::tma_store_wait<0>();
      });
    }
  }

  __device__ __forceinline__ void store_dq(uint32_t item, QueryGradient& dq) const {
    constexpr int kLineLanes = kSwizzleBytes / kPackBytes;
    dq.scale_rows({scale(), scale()});
    store_transposed(shared_.dy.address(warpgroup_), rounded<T>(dq));
    sync_warpgroup(warpgroup_);
    const int chunk = threadIdx.x % kLineLanes;
    T* const first =
        arguments_.heads_of<T>(arguments_.dq, item) + (box(item) * kBoxColumns) + (chunk * kChunk);
    for (int head = threadIdx.x % kWarpgroupThreads / kLineLanes; head < arguments_.heads; head += kStep) {
      const std::byte* const from = shared_.dy.boxes[warpgroup_] + swizzled_offset(head, chunk);
      *reinterpret_cast<uint4*>(first + (head * arguments_.dq.head_stride)) =
          *reinterpret_cast<const uint4*>(from);
    }
  }

  const GradientsArguments& arguments_;
  GradientsShared<T, Heads>& shared_;
  int warpgroup_;
  ptx::RegisterOperand<T, kHeadSlices> q_;  // Transposed.
  State state_;
};

template <class T, int Heads>
__global__ void __launch_bounds__(GradientsShared<T, Heads>::kThreads, 1)
    sparse_attention_gradients(const __grid_constant__ GradientsArguments arguments) {
  extern __shared__ __align__(kTileAlignment) std::byte bytes[];
  auto& shared = *reinterpret_cast<GradientsShared<T, Heads>*>(bytes);
  const int warpgroup = uniform_warp_index() / kWarpgroupWarps;
  if (threadIdx.x == 0) {
    shared.pipeline.init(kWarpgroupThreads, kWarpgroups);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  pdl_sync();

  constexpr int kProducerRegisters = 32;
  if (warpgroup == kWarpgroups) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce(arguments, shared);
  } else {
    ptx::setmaxnreg_inc<consumer_registers(kWarpgroups, kProducerRegisters)>();
    GradientsConsumer<T, Heads>(arguments, shared, warpgroup).run();
  }
}

template <class T, int Heads>
void launch_gradients(Gpu device, const GradientsArguments& arguments) {
  launch_grid(device, arguments.grid<GradientsShared<T, Heads>>(device), sparse_attention_gradients<T, Heads>,
              arguments);
}

}  // namespace

void launch_hopper_sparse_backward(Gpu device, const SparseAttentionBackwardParams& backward,
                                   const KeyLists& lists) {
  const SparseAttentionParams& params = backward.forward;
  const int64_t rows = round_up(params.count, kKeys);
  SparseWeights weights{.data = nullptr,
                        .halves = static_cast<int>(divide_up(params.heads_per_group(), kTileHeads)),
                        .plane_bytes = static_cast<int>(rows * SparseWeights::kRowBytes)};
  const Scratch<std::byte> memory(device, lists.numbers.size() * 2 * weights.halves * weights.plane_bytes);
  weights.data = memory.data();
  launch_sparse_weights(device, backward, lists, weights);

  visit_among<BFloat16, Half>(params.dtype, [&]<class T>() {
    const auto multiply = [&](void* terms, int64_t width, bool uses_ds, bool uses_p) {
      const TmaTensor by_list{terms, params.count, width, width, lists.numbers.size(), params.count * width};
      const GradientsArguments arguments{
          {params, lists, kParts},
          terms != nullptr ? make_tensor_map(TmaTile<T, kKeys>::box(), by_list) : CUtensorMap{},
          terms,
          terms != nullptr ? static_cast<int>(width) : 0,
          static_cast<float>(params.scale),
          backward.dy,
          backward.dq,
          weights,
          uses_ds,
          uses_p};
      weights.halves == 1 ? launch_gradients<T, kTileHeads>(device, arguments)
                          : launch_gradients<T, 2 * kTileHeads>(device, arguments);
    };
    multiply(backward.dk_terms, params.width, true, backward.folds_dv);
    if (backward.dv_terms != nullptr) multiply(backward.dv_terms, params.value_width, false, true);
  });
}

}  // namespace backreel::detail::gpu

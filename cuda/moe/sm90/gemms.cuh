#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/moe/launchers.h"
#include "cuda/moe/sm90/activation.cuh"

// moe's fused GEMMs, on the Hopper kernel. Only TMA can multicast, so what is gathered is always the kernel's
// `b`, which a block has to itself. docs/internals/moe-kernels.md has the design.
namespace backreel::detail::gpu {
namespace moe_sm90 {

using ptx::Major;

template <class T>
GatheredMatrix matrix_of(const GatheredRows& rows) {
  return {static_cast<const std::byte*>(rows.tokens), static_cast<uint32_t>(rows.width * sizeof(T))};
}

// Each expert's gathered tokens times its matrix [width, features], whose order is that of the kernel's `a`.
template <class T, Major Order>
struct TokensTimesMatrices : Persistent {
  TokensTimesMatrices(Gpu device, const Groups& divided, const GatheredRows& rows, const Matrices& matrices,
                      int64_t features, int64_t tile_features)
      : Persistent(device, divided),
        map(map_of_matrices(Box<T>::box(), matrices, groups.count, rows.width, features)),
        schedule(groups, tile_features, rows.width, clusters),
        tokens(matrix_of<T>(rows)),
        sources(rows.sources),
        batch_step(matrices.batch_stride == 0 ? 0 : 1) {}

  using Element = T;
  using MGrouped = TileLayout<kRowStep, Order, Major::k>;
  using KGrouped = MGrouped;
  static constexpr bool kGathers = true;

  __device__ void prefetch_at_start() const { ptx::prefetch_tensor_map(map); }
  __device__ const CUtensorMap& map_of_a(const Tile& /*tile*/) const { return map; }
  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int feature, int k) const {
    return coordinates_in_matrix<Order>(feature, k, tile.group * batch_step);
  }

  __device__ const GatheredMatrix& gathered(const Tile& /*tile*/) const { return tokens; }
  __device__ int source_of(int row) const { return sources[row].token; }

  CUtensorMap map;
  MGroupedSchedule schedule;
  GatheredMatrix tokens;
  const RowSource* sources;
  int batch_step;
};

template <class T, Major Order, ExpertFunction Function>
struct Activate : TokensTimesMatrices<T, Order> {
  using Base = TokensTimesMatrices<T, Order>;
  using Mainloop = WgmmaMainloop<Activate>;
  using Epilogue = RowEpilogue<Activate, ActivateRows<T, Function>>;

  Activate(Gpu device, const FusedActivateParams& params)
      : Base(device, params.groups, params.x, params.gate_up, params.epilogue.layer.pre_width(),
             interleaved_features(params.epilogue.layer)),
        epilogue(params.epilogue) {}

  // A box that runs past the end of the gate gives results that nothing reads.
  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int feature, int k) const {
    const int box = feature / kInterleave;
    const int in_matrix = (box / 2 * kInterleave) + (box % 2 * static_cast<int>(epilogue.layer.hidden));
    return Base::coordinates_of_a(tile, is_gated(Function) ? in_matrix : feature, k);
  }

  ActivateParams epilogue;
};

template <class T, Major Order, ExpertFunction Function>
struct ActivateBackward : TokensTimesMatrices<T, Order> {
  using Mainloop = WgmmaMainloop<ActivateBackward>;
  using Epilogue = RowEpilogue<ActivateBackward, ActivateBackwardRows<T, Function>>;

  ActivateBackward(Gpu device, const FusedActivateBackwardParams& params, float* weight_parts)
      : TokensTimesMatrices<T, Order>(device, params.groups, params.dy, params.down,
                                      params.epilogue.layer.hidden, params.epilogue.layer.hidden),
        epilogue(params.epilogue),
        parts(weight_parts) {}

  ActivateBackwardParams epilogue;
  float* parts;
};

// Thread i sums the parts of the gradient of slot i's weight, in order.
struct SumWeightParts {
  ActivateBackwardParams params;
  const float* parts;
  int64_t count;

  __device__ void operator()(int64_t slot) const {
    const int64_t row = params.slots.row_of[slot];
    float sum = 0;
    for (int64_t part = 0; row >= 0 && part < count; ++part) sum += parts[(part * params.count) + row];
    store_float(params.grad_weights_dtype, params.grad_weights, slot, sum);
  }
};

template <class T>
struct Wgrads : Persistent {
  struct Operands {
    CUtensorMap hidden, out;
    GatheredMatrix tokens;
    bool is_wanted, out_is_f32, out_is_transposed;
  };

  Wgrads(Gpu device, const FusedWgradsParams& params)
      : Persistent(device, params.groups),
        first(operands_of(params.wgrads[0])),
        second(operands_of(params.wgrads[1])),
        sources(params.either().gathered.sources),
        schedule(groups, {params.wgrads[0].features, params.wgrads[1].features},
                 params.either().gathered.width, clusters) {}

  Operands operands_of(const GatheredWgrad& wgrad) const {
    if (wgrad.features == 0) return {};
    const TmaBox box = box_of(wgrad.out_dtype);
    const int64_t width = wgrad.gathered.width;
    const TmaTensor transposed{wgrad.out,      width,        wgrad.features,
                               wgrad.features, groups.count, width * wgrad.features};
    return {.hidden = make_ragged_map(Box<T>::box(), wgrad.hidden, wgrad.features, wgrad.features),
            .out = wgrad.out_is_transposed ? make_tensor_map(box, transposed)
                                           : make_ragged_map(box, wgrad.out, width, width),
            .tokens = matrix_of<T>(wgrad.gathered),
            .is_wanted = true,
            .out_is_f32 = wgrad.out_dtype == f32,
            .out_is_transposed = wgrad.out_is_transposed};
  }

  using Element = T;
  using Mainloop = WgmmaMainloop<Wgrads>;
  using Epilogue = StoreEpilogue<Wgrads, Identity>;
  using KGrouped = TileLayout<kRowStep, Major::mn, Major::mn>;
  using MGrouped = KGrouped;
  static constexpr bool kGathers = true;

  __device__ const Operands& operands(const Tile& tile) const { return tile.is_second ? second : first; }

  __device__ void prefetch_at_start() const {
    if (first.is_wanted) ptx::prefetch_tensor_map(first.hidden);
    if (second.is_wanted) ptx::prefetch_tensor_map(second.hidden);
  }
  __device__ const CUtensorMap& map_of_a(const Tile& tile) const { return operands(tile).hidden; }
  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int feature, int k) const {
    return ragged_coordinates(k, tile.k_end, feature);
  }

  __device__ const GatheredMatrix& gathered(const Tile& tile) const { return operands(tile).tokens; }
  __device__ int source_of(int row) const { return sources[row].token; }

  __device__ Output output(const Tile& tile) const {
    const Operands& own = operands(tile);
    return {&own.out, own.out_is_f32, own.out_is_transposed};
  }

  Operands first, second;
  const RowSource* sources;
  WgradSchedule schedule;
};

template <template <class, Major, ExpertFunction> class Gemm, class T, class Params, class... More>
void launch_for(Gpu device, const Matrices& matrices, const Params& params, const More&... more) {
  visit_function(params.epilogue.layer.function, [&]<ExpertFunction Function>() {
    matrices.column_major ? launch_gemm(device, Gemm<T, Major::k, Function>(device, params, more...))
                          : launch_gemm(device, Gemm<T, Major::mn, Function>(device, params, more...));
  });
}

}  // namespace moe_sm90

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedActivateParams& params) {
  moe_sm90::launch_for<moe_sm90::Activate, T>(device, params.gate_up, params);
}

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedActivateBackwardParams& params) {
  using namespace moe_sm90;
  const ActivateBackwardParams& epilogue = params.epilogue;
  const int64_t count = divide_up(epilogue.layer.hidden, kFeaturesPerPart);
  const Scratch<float> parts(device, epilogue.grad_weights != nullptr ? count * epilogue.count : 0);
  launch_for<ActivateBackward, T>(device, params.down, params, parts.data());
  if (epilogue.grad_weights == nullptr) return;
  launch_for_each(device, epilogue.count, SumWeightParts{epilogue, parts.data(), count});
}

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedWgradsParams& params) {
  launch_gemm(device, moe_sm90::Wgrads<T>(device, params));
}

}  // namespace backreel::detail::gpu

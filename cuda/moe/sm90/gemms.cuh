#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/moe/launchers.h"
#include "cuda/moe/sm90/activation.cuh"

// moe's fused GEMMs, on the Hopper kernel. Only TMA can multicast, so what is gathered is always the kernel's
// `b`, which a block has to itself. docs/internals/hopper-moe.md has the design.
namespace backreel::detail::gpu {
namespace moe_sm90 {

using ptx::Major;

template <class T>
__device__ GatheredBox box_of(const GatheredRows& rows, int row, int end_row, int column) {
  return {static_cast<const std::byte*>(rows.tokens), static_cast<int>(rows.width * sizeof(T)), row, end_row,
          column * static_cast<int>(sizeof(T))};
}

// Each expert's gathered tokens times its matrix [width, features], whose order is that of the kernel's `a`.
template <class T, Major Order>
struct TokensTimesMatrices : Persistent {
  TokensTimesMatrices(Gpu device, const Groups& divided, const GatheredRows& rows, const Matrices& matrices,
                      int64_t features, int64_t tile_features)
      : Persistent(device, divided),
        map(map_of_matrices(Box<T>::box(), matrices, groups.count, rows.width, features)),
        schedule(groups, tile_features, rows.width, clusters),
        gathered(rows),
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

  __device__ int source_of(int row) const { return gathered.sources[row].token; }
  __device__ GatheredBox gathered_box(const Tile& tile, int warpgroup) const {
    return box_of<T>(gathered, tile.column + dealt_column(warpgroup), tile.column + tile.columns, 0);
  }

  CUtensorMap map;
  MGroupedSchedule schedule;
  GatheredRows gathered;
  int batch_step;
};

template <class T, Major Order>
struct Activate : TokensTimesMatrices<T, Order> {
  using Base = TokensTimesMatrices<T, Order>;
  using Mainloop = WgmmaMainloop<Activate>;
  using Epilogue = RowEpilogue<Activate, ActivateRows<T>>;

  Activate(Gpu device, const FusedActivateParams& params)
      : Base(device, params.groups, params.x, params.gate_up, params.epilogue.layer.pre_width(),
             interleaved_features(params.epilogue.layer)),
        epilogue(params.epilogue) {}

  // A box that runs past the end of the gate gives results that nothing reads.
  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int feature, int k) const {
    const int box = feature / kInterleave;
    const int in_matrix = (box / 2 * kInterleave) + (box % 2 * static_cast<int>(epilogue.layer.hidden));
    return Base::coordinates_of_a(tile, is_gated(epilogue.layer.function) ? in_matrix : feature, k);
  }

  ActivateParams epilogue;
};

template <class T, Major Order>
struct ActivateBackward : TokensTimesMatrices<T, Order> {
  using Mainloop = WgmmaMainloop<ActivateBackward>;
  using Epilogue = RowEpilogue<ActivateBackward, ActivateBackwardRows<T>>;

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
    GatheredWgrad wgrad;
  };

  Wgrads(Gpu device, const FusedWgradsParams& params)
      : Persistent(device, params.groups),
        first(operands_of(params.wgrads[0])),
        second(operands_of(params.wgrads[1])),
        gathered(params.wgrads[first.wgrad.features > 0 ? 0 : 1].gathered),
        schedule(groups, {first.wgrad.features, second.wgrad.features}, gathered.width, clusters) {}

  Operands operands_of(const GatheredWgrad& wgrad) const {
    if (wgrad.features == 0) return {};
    const TmaBox box = gemm_sm90::box_of(wgrad.out_dtype);
    const int64_t width = wgrad.gathered.width;
    return {make_ragged_map(Box<T>::box(), wgrad.hidden, wgrad.features, wgrad.features),
            wgrad.out_is_transposed ? make_tensor_map(box, {wgrad.out, width, wgrad.features, wgrad.features,
                                                            groups.count, width * wgrad.features})
                                    : make_ragged_map(box, wgrad.out, width, width),
            wgrad};
  }

  using Element = T;
  using Mainloop = WgmmaMainloop<Wgrads>;
  using Epilogue = StoreEpilogue<Wgrads, Identity>;
  using KGrouped = TileLayout<kRowStep, Major::mn, Major::mn>;
  using MGrouped = KGrouped;
  static constexpr bool kGathers = true;

  __device__ const Operands& operands(const Tile& tile) const { return tile.is_second ? second : first; }

  __device__ void prefetch_at_start() const {
    if (first.wgrad.features > 0) ptx::prefetch_tensor_map(first.hidden);
    if (second.wgrad.features > 0) ptx::prefetch_tensor_map(second.hidden);
  }
  __device__ const CUtensorMap& map_of_a(const Tile& tile) const { return operands(tile).hidden; }
  __device__ TmaCoordinates coordinates_of_a(const Tile& tile, int feature, int k) const {
    return ragged_coordinates(k, tile.k_end, feature);
  }

  __device__ int source_of(int row) const { return gathered.sources[row].token; }
  __device__ GatheredBox gathered_box(const Tile& tile, int warpgroup) const {
    return box_of<T>(operands(tile).wgrad.gathered, tile.k_begin, tile.k_end,
                     block_column(tile) + (warpgroup * ptx::kWgmmaM));
  }

  __device__ Output output(const Tile& tile) const {
    const Operands& own = operands(tile);
    return {&own.out, own.wgrad.out_dtype == f32, own.wgrad.out_is_transposed};
  }

  Operands first, second;
  GatheredRows gathered;  // For what the two have in common.
  WgradSchedule schedule;
};

template <template <class, Major> class Gemm, class T, class... Arguments>
void launch_in_order_of(const Matrices& matrices, Gpu device, const Arguments&... arguments) {
  matrices.column_major ? launch_gemm(device, Gemm<T, Major::k>(device, arguments...))
                        : launch_gemm(device, Gemm<T, Major::mn>(device, arguments...));
}

}  // namespace moe_sm90

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedActivateParams& params) {
  moe_sm90::launch_in_order_of<moe_sm90::Activate, T>(params.gate_up, device, params);
}

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedActivateBackwardParams& params) {
  using namespace moe_sm90;
  const ActivateBackwardParams& epilogue = params.epilogue;
  const int64_t count =
      epilogue.grad_weights == nullptr ? 0 : divide_up(epilogue.layer.hidden, kFeaturesPerPart);
  const Scratch<float> parts(device, count * epilogue.count);
  launch_in_order_of<ActivateBackward, T>(params.down, device, params, count > 0 ? parts.data() : nullptr);
  if (count > 0) launch_for_each(device, epilogue.count, SumWeightParts{epilogue, parts.data(), count});
}

template <class T>
void HopperMoe<T>::launch(Gpu device, const FusedWgradsParams& params) {
  launch_gemm(device, moe_sm90::Wgrads<T>(device, params));
}

}  // namespace backreel::detail::gpu

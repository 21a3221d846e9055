#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "cuda/primitives/alignment.h"
#include "ops/common/kernel_override.h"
#include "ops/gemm/gmm_params.h"
#include "ops/gemm/matmul_params.h"

// Which kernel takes a GEMM. No value in device memory has a say.
namespace backreel::detail::gpu {

enum class GmmChoice { plain, portable, hopper };

inline std::string_view name_of(GmmChoice choice) {
  if (choice == GmmChoice::plain) return "plain";
  return choice == GmmChoice::portable ? "portable" : "hopper";
}

// Tensor maps need aligned rows, at least one element, 32-bit coordinates and bounded strides.
inline bool fits_tensor_maps(const GmmParams& params) {
  const auto in_range = [](int64_t size) { return size > 0 && size <= 1 << 30; };
  const auto fits = [&](const Matrices& matrices, DType dtype) {
    return is_16_byte_aligned(matrices, dtype) && in_range(matrices.leading_stride) &&
           matrices.batch_stride < int64_t{1} << 38;
  };
  const bool m_grouped = params.grouping == Grouping::m;
  return in_range(params.groups.count) && in_range(params.groups.rows) &&
         in_range(m_grouped ? params.k : params.groups.count * params.m) && fits(params.a, params.dtype) &&
         fits(params.b, params.dtype) && fits(params.out_matrices(), params.out_dtype);
}

// The Hopper kernel takes exact f32 on f64 tensor cores, which some cards have at a small part of the usual
// rate.
inline GmmChoice choose_gmm(const GmmParams& params, int compute_capability, KernelChoice forced,
                            int f32_to_f64_ratio = 2) {
  if (forced == KernelChoice::plain || params.dtype == f64) return GmmChoice::plain;
  const bool hopper_can = compute_capability == 90 && fits_tensor_maps(params) &&
                          (!params.is_exact_f32() || f32_to_f64_ratio <= 2);
  return hopper_can && forced != KernelChoice::portable ? GmmChoice::hopper : GmmChoice::portable;
}

// Whether the GEMV kernel should take a dense GEMM from cuBLAS. It starts sooner, which pays where there is
// little to read. But it reads b once for each row of a, and one warp sums the whole of K.
inline bool takes_gemv(const MatmulParams& gemm, KernelChoice forced) {
  const int64_t bytes = gemm.k * static_cast<int64_t>(element_size(gemm.dtype));
  const bool has_its_form = gemm.batch == 1 && !gemm.a.column_major && gemm.b.column_major &&
                            bytes % kPackBytes == 0 && is_16_byte_aligned(gemm.a, gemm.dtype) &&
                            is_16_byte_aligned(gemm.b, gemm.dtype);
  if (!has_its_form || forced == KernelChoice::plain || forced == KernelChoice::tuned) return false;
  if (gemm.m > 8 || bytes > 16 << 10) return false;
  constexpr int64_t kWarpBytes = 2 << 10;  // What a warp loads at once. A shorter row takes as long.
  if (gemm.m == 1 && bytes >= kWarpBytes) return true;
  return gemm.m * gemm.n * std::max(bytes, kWarpBytes) <= 16 << 20;
}

// A dense GEMM as one group, if the Hopper kernel should take it from cuBLAS. That kernel stores a tile while
// it multiplies the next, which pays where there are many waves of tiles.
inline std::optional<GmmParams> as_hopper_gmm(const MatmulParams& dense, int compute_capability,
                                              KernelChoice forced) {
  const bool is_large = std::min(dense.m, dense.n) >= 1024 && dense.m * dense.n >= 40 << 20 && dense.k >= 256;
  const bool has_its_form = element_size(dense.dtype) == 2 && dense.batch == 1 && dense.addend == nullptr &&
                            dense.out_dtype == dense.dtype && !dense.a.column_major;
  if (!has_its_form || (!is_large && forced != KernelChoice::tuned)) return std::nullopt;
  const GmmParams gemm{.grouping = Grouping::m,
                       .dtype = dense.dtype,
                       .out_dtype = dense.out_dtype,
                       .allow_tf32 = false,
                       .groups = {.sizes = {}, .count = 1, .rows = dense.m},
                       .a = dense.a,
                       .b = dense.b,
                       .out = dense.out,
                       .m = 0,
                       .n = dense.n,
                       .k = dense.k};
  if (choose_gmm(gemm, compute_capability, forced) != GmmChoice::hopper) return std::nullopt;
  return gemm;
}

}  // namespace backreel::detail::gpu

#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "cuda/gemm/staged_tile.h"
#include "ops/common/kernel_override.h"

namespace backreel::detail::gpu::realign {

// cuBLAS's fast 16-bit kernels want each matrix to have lines that start and end on multiples of 16 bytes,
// and its others run at about a fifth of their rate. So a large GEMM stages any other matrix in scratch
// memory, padded with zeros. It is cut into tiles along the batch and the longer of M and N, which bounds
// that memory. K is never cut, so no rounding is added.
class Plan {
 public:
  // None where the GEMM is aligned, or would not repay the copies. Tests force it with the tuned choice, and
  // the smallest tiles with `split`.
  static std::optional<Plan> of(const MatmulParams& gemm, const KernelOverride& forced) {
    // The FLOPs whose speed-up pays for the launches, and for a byte staged, estimated from an H100's rates.
    constexpr double kLaunchFlops = 2e9;
    constexpr double kFlopsPerByte = 192;
    const bool is_forced = forced.choice == KernelChoice::tuned;
    // The slow kernels work out whole tiles, except for a product with a vector.
    const int64_t side = std::min(gemm.m, gemm.n) > 1 ? 128 : 1;
    const double flops = 2.0 * static_cast<double>(gemm.batch * round_up(gemm.m, side)) *
                         static_cast<double>(round_up(gemm.n, side)) * static_cast<double>(gemm.k);
    if (element_size(gemm.dtype) != 2 || forced.choice == KernelChoice::plain) return std::nullopt;
    if (!is_forced && flops < kLaunchFlops) return std::nullopt;
    const Tile whole(gemm, {0, gemm.batch}, {0, gemm.m}, {0, gemm.n});
    if (whole.scratch_bytes() == 0) return std::nullopt;

    Plan plan(gemm, forced.split.value_or(false));
    double staged_bytes = 0;
    plan.visit_tiles([&](const Tile& tile, const Fresh& fresh) {
      for (size_t i = 0; i < kMatrices; ++i) {
        const double copies = i == kOut && gemm.addend != nullptr ? 2 : 1;
        if (fresh[i]) staged_bytes += copies * static_cast<double>(tile.matrices[i].scratch_bytes());
      }
    });
    if (!is_forced && flops < kLaunchFlops + (kFlopsPerByte * staged_bytes)) return std::nullopt;
    return plan;
  }

  int64_t scratch_bytes() const { return offsets_[kMatrices]; }

  // Calls copy(CopyLines) and multiply(MatmulParams) in the order in which they must run.
  void run(std::byte* scratch, const auto& copy, const auto& multiply) const {
    visit_tiles([&](Tile tile, const Fresh& fresh) {
      for (size_t i = 0; i < kMatrices; ++i) tile.matrices[i].padded.data = scratch + offsets_[i];
      const auto& [a, b, out] = tile.matrices;
      if (a.is_staged && fresh[kA]) copy(CopyLines(a.padded, a.given));
      if (b.is_staged && fresh[kB]) copy(CopyLines(b.padded, b.given));
      if (out.is_staged && gemm_.addend != nullptr) copy(CopyLines(out.padded, tile.addend));
      multiply(tile.gemm(gemm_));
      if (out.is_staged) copy(CopyLines(out.given, out.padded));
    });
  }

 private:
  // Whether a tile's part of each matrix differs from that of the tile before.
  using Fresh = std::array<bool, kMatrices>;

  Plan(const MatmulParams& gemm, bool smallest_tiles)
      : gemm_(gemm), cuts_rows_(gemm.m >= gemm.n), batch_step_(gemm.batch) {
    const int64_t max_bytes = smallest_tiles ? 0 : int64_t{512} << 20;
    const int64_t unit = smallest_tiles ? kPackElements : 128;
    // A ragged end is a tile of its own, so that it alone is padded.
    const int64_t length = cuts_rows_ ? gemm.m : gemm.n;
    const bool is_ragged = length % kPackElements != 0 && (!cuts_rows_ || gemm.a.column_major);
    const int64_t bulk = is_ragged && length > unit ? length / unit * unit : length;

    while (batch_step_ > 1 && tile_at({0, batch_step_}, {0, bulk}).scratch_bytes() > max_bytes) {
      batch_step_ = divide_up(batch_step_, 2);
    }
    // Cutting does not shrink the other operand, which is the smaller one.
    const auto cut_bytes = [this](int64_t step) {
      const Tile tile = tile_at({0, batch_step_}, {0, step});
      return tile.scratch_bytes() - tile.matrices[cuts_rows_ ? kB : kA].scratch_bytes();
    };
    int64_t step = bulk;
    while (step > unit && cut_bytes(step) > max_bytes) step = round_up(divide_up(step, 2), unit);
    for (int64_t first = 0; first < bulk; first += step) {
      cuts_.push_back({first, std::min(first + step, bulk)});
    }
    if (bulk < length) cuts_.push_back({bulk, length});

    std::array<int64_t, kMatrices> largest{};
    visit_tiles([&](const Tile& tile, const Fresh& /*fresh*/) {
      for (size_t i = 0; i < kMatrices; ++i) {
        largest[i] = std::max(largest[i], tile.matrices[i].scratch_bytes());
      }
    });
    for (size_t i = 0; i < kMatrices; ++i) offsets_[i + 1] = offsets_[i] + round_up(largest[i], 256);
  }

  Tile tile_at(Range batches, Range cut) const {
    return {gemm_, batches, cuts_rows_ ? cut : Range{0, gemm_.m}, cuts_rows_ ? Range{0, gemm_.n} : cut};
  }

  template <class Body>
  void visit_tiles(const Body& body) const {
    for (int64_t first = 0; first < gemm_.batch; first += batch_step_) {
      for (const Range& cut : cuts_) {
        body(tile_at({first, std::min(first + batch_step_, gemm_.batch)}, cut),
             Fresh{cuts_rows_ || cut.begin == 0, !cuts_rows_ || cut.begin == 0, true});
      }
    }
  }

  MatmulParams gemm_;
  bool cuts_rows_;
  int64_t batch_step_;
  std::vector<Range> cuts_;
  std::array<int64_t, kMatrices + 1> offsets_{};  // Of each matrix's place in the scratch memory.
};

}  // namespace backreel::detail::gpu::realign

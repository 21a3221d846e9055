#pragma once

#include <array>

#include "cuda/gemm/copy_lines.h"
#include "ops/common/range.h"
#include "ops/gemm/matmul_params.h"

// Which matrices of a tile of a 16-bit GEMM must be staged in scratch memory, for all their lines to start
// and end on multiples of 16 bytes.
namespace backreel::detail::gpu::realign {

constexpr int64_t kPackElements = kPackBytes / 2;
// The positions of a tile's matrices.
constexpr size_t kA = 0, kB = 1, kOut = 2, kMatrices = 3;

inline bool has_aligned_lines(const Lines& lines) {
  return is_aligned(lines.data) && (lines.line_stride | lines.matrix_stride) % kPackBytes == 0;
}

inline Lines lines_of(const Matrices& matrices, DType dtype, Range batch, Range rows, Range columns) {
  const auto bytes = static_cast<int64_t>(element_size(dtype));
  const int64_t offset = (batch.begin * matrices.batch_stride) + matrices.offset(rows.begin, columns.begin);
  const bool is_one = batch.size() == 1 || matrices.batch_stride == 0;
  return {.data = static_cast<std::byte*>(const_cast<void*>(matrices.data)) + (offset * bytes),
          .matrices = is_one ? 1 : batch.size(),
          .lines = (matrices.column_major ? columns : rows).size(),
          .line_bytes = (matrices.column_major ? rows : columns).size() * bytes,
          .matrix_stride = is_one ? 0 : matrices.batch_stride * bytes,
          .line_stride = matrices.leading_stride * bytes};
}

// A tile's part of one matrix.
struct Part {
  Lines given{}, padded{};
  bool is_staged = false;

  Part() = default;
  Part(const Lines& lines, int64_t padded_lines, int64_t line_bytes, int64_t line_stride)
      : given(lines),
        padded{.data = nullptr,
               .matrices = lines.matrices,
               .lines = padded_lines,
               .line_bytes = line_bytes,
               .matrix_stride = lines.matrices > 1 ? padded_lines * line_stride : 0,
               .line_stride = line_stride},
        is_staged(!has_aligned_lines(lines) || padded_lines != lines.lines ||
                  line_bytes != lines.line_bytes) {}

  const Lines& used() const { return is_staged ? padded : given; }
  int64_t scratch_bytes() const {
    return is_staged ? padded.matrices * padded.lines * padded.line_stride : 0;
  }
};

// A rectangle of a GEMM's output for some of its batch, over all of K.
struct Tile {
  int64_t batch, m, n, k;  // Padded where some matrix's lines run along them.
  std::array<Part, kMatrices> matrices;
  Lines addend{};

  Tile(const MatmulParams& gemm, Range batches, Range rows, Range columns)
      : batch(batches.size()),
        m(round_up(rows.size(), gemm.a.column_major ? kPackElements : 1)),
        n(round_up(columns.size(), kPackElements)),
        k(round_up(gemm.k, !gemm.a.column_major || gemm.b.column_major ? kPackElements : 1)) {
    const auto operand = [&](const Matrices& given, Range down, Range across, int64_t height, int64_t width) {
      const int64_t line_bytes = 2 * (given.column_major ? height : width);
      return Part(lines_of(given, gemm.dtype, batches, down, across), given.column_major ? width : height,
                  line_bytes, round_up(line_bytes, kCacheLineBytes));
    };
    matrices[kA] = operand(gemm.a, rows, {0, gemm.k}, m, k);
    matrices[kB] = operand(gemm.b, {0, gemm.k}, columns, k, n);

    const auto like_output = [&](const void* data) {
      return lines_of({data, gemm.m * gemm.n, gemm.n, false}, gemm.out_dtype, batches, rows, columns);
    };
    const int64_t row_bytes = n * static_cast<int64_t>(element_size(gemm.out_dtype));
    Part& out = matrices[kOut];
    out = Part(like_output(gemm.out), m, row_bytes, row_bytes);
    if (gemm.addend != nullptr) addend = like_output(gemm.addend);
    // A GEMM's output is dense.
    const bool is_dense =
        out.given.line_stride == row_bytes && out.given.matrix_stride == out.padded.matrix_stride;
    out.is_staged |= !is_dense || !has_aligned_lines(addend);
  }

  int64_t scratch_bytes() const {
    return matrices[kA].scratch_bytes() + matrices[kB].scratch_bytes() + matrices[kOut].scratch_bytes();
  }

  MatmulParams gemm(const MatmulParams& whole) const {
    const auto operand = [](const Lines& lines, const Matrices& given) {
      return Matrices{lines.data, lines.matrix_stride / 2, lines.line_stride / 2, given.column_major};
    };
    const Part& out = matrices[kOut];
    return {.dtype = whole.dtype,
            .out_dtype = whole.out_dtype,
            .a = operand(matrices[kA].used(), whole.a),
            .b = operand(matrices[kB].used(), whole.b),
            .addend = whole.addend != nullptr && out.is_staged ? out.padded.data : addend.data,
            .out = out.used().data,
            .batch = batch,
            .m = m,
            .n = n,
            .k = k};
  }
};

}  // namespace backreel::detail::gpu::realign

#include "convert.h"
#include "gmm_tiles.cuh"
#include "pack.cuh"
#include "ptx.cuh"
#include "visit_dtype.h"

// Grouped matmul on the tensor cores of sm_80 and later. A block of four warps takes a 128x128 tile, a
// quarter each, and walks its depth in steps of 64 through a ring of shared-memory stages.
namespace backreel::detail::gpu {
namespace {

constexpr int kTile = 128;
constexpr int kDepth = 64;
constexpr int kStages = 3;
constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kWarpTile = kTile / 2;
constexpr int kFragmentSide = 16;
constexpr int kFragments = kWarpTile / kFragmentSide;
constexpr int kSlices = kDepth / kFragmentSide;
constexpr int kPanelBytes = kTile * kDepth * 2;
constexpr int kStageBytes = 2 * kPanelBytes;

using Chunk = Pack<uint16_t>;

// One operand of a tile: kTile rows of a or columns of b (its side), by the depth. In shared memory it keeps
// the orientation it came in, as lines of 16-byte chunks.
template <bool DepthIsAdjacent, bool Aligned>
class Operand {
 public:
  __device__ Operand(const Matrices& source, int64_t offset, int64_t side, std::byte* panel)
      : next_(static_cast<const uint16_t*>(source.data) + offset + (own_line() * source.leading_stride) +
              (own_chunk() * Chunk::kCount)),
        stride_(source.leading_stride),
        side_(static_cast<int>(std::min<int64_t>(side, kTile))),
        panel_(panel) {}

  // Fetches the next step. Whatever lies past the side or the depth becomes zero, in both operands: it may
  // belong to another group, and zero times its infinity would be NaN.
  __device__ void fetch(int stage, int depth) {
    const int lines = (DepthIsAdjacent ? side_ : depth) - own_line();
    const int length = (DepthIsAdjacent ? depth : side_) - (own_chunk() * Chunk::kCount);
    const int elements = min(max(length, 0), Chunk::kCount);
    std::byte* destination = panel_ + (stage * kStageBytes) + swizzled(own_line(), own_chunk());
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesPerPass) {
      copy(destination + (line * kLineBytes), next_ + (line * stride_), line < lines ? elements : 0);
    }
    next_ += DepthIsAdjacent ? kDepth : kDepth * stride_;
  }

  // The 16x16 block at `across` and `along` the depth. Its quarters go across first, as mma wants of a, or
  // along first, as it wants of b.
  template <bool AcrossFirst>
  __device__ ptx::Fragment fragment(int stage, int across, int along) const {
    const int quarter = lane_index() / 8;
    across += 8 * (AcrossFirst ? quarter % 2 : quarter / 2);
    along += 8 * (AcrossFirst ? quarter / 2 : quarter % 2);
    const int line = (DepthIsAdjacent ? across : along) + (lane_index() % 8);
    const int chunk = (DepthIsAdjacent ? along : across) / Chunk::kCount;
    return ptx::load_fragment<!DepthIsAdjacent>(ptx::shared_address(panel_) + (stage * kStageBytes) +
                                                swizzled(line, chunk));
  }

 private:
  static constexpr int kLines = DepthIsAdjacent ? kTile : kDepth;
  static constexpr int kLineBytes = kPanelBytes / kLines;
  static constexpr int kChunksPerLine = kLineBytes / kPackBytes;
  static constexpr int kLinesPerPass = kThreads / kChunksPerLine;
  static_assert(kLinesPerPass % 8 == 0, "a thread's chunks must share one swizzle");

  static __device__ int own_line() { return threadIdx.x / kChunksPerLine; }
  static __device__ int own_chunk() { return threadIdx.x % kChunksPerLine; }

  // Puts one chunk of eight successive lines, which ldmatrix reads together, in eight different banks.
  static __device__ int swizzled(int line, int chunk) {
    return (line * kLineBytes) + ((chunk ^ (line & 7)) * kPackBytes);
  }

  static __device__ void copy(std::byte* destination, const uint16_t* source, int elements) {
    if constexpr (Aligned) {
      ptx::copy_async(ptx::shared_address(destination), source, 2 * elements);
    } else {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < Chunk::kCount; ++i) chunk[i] = i < elements ? source[i] : 0;
      *reinterpret_cast<Chunk*>(destination) = chunk;
    }
  }

  const uint16_t* next_;
  int64_t stride_;
  int side_;
  std::byte* panel_;
};

// A warp's quarter of the tile, as 16x8 blocks in mma's layout.
struct WarpSums {
  float blocks[kFragments][2 * kFragments][4] = {};

  static constexpr int kCount = kWarpTile * kWarpTile / kWarpThreads;
  __device__ float& operator[](int i) {
    return blocks[i / (8 * kFragments)][i / 4 % (2 * kFragments)][i % 4];
  }

  static __device__ int first_row() { return warp_index() / 2 * kWarpTile; }
  static __device__ int first_column() { return warp_index() % 2 * kWarpTile; }

  // By way of shared memory, which turns each lane's scattered pairs into whole rows.
  template <class Out>
  __device__ void store(const GmmKernel& kernel, const Product& tile, std::byte* shared) const {
    constexpr int kPadded = kWarpTile + 8;
    using Staged = Out[kWarpTile][kPadded];
    static_assert(sizeof(Staged) * (kThreads / kWarpThreads) <= kStages * kStageBytes);
    Staged& staged = reinterpret_cast<Staged*>(shared)[warp_index()];
#pragma unroll
    for (int row = 0; row < kWarpTile; row += 8) {
#pragma unroll
      for (int column = 0; column < kWarpTile; column += 8) {
        const float* pair = &blocks[row / 16][column / 8][row % 16 / 4];
        *reinterpret_cast<Pack<Out, 2>*>(
            &staged[row + (lane_index() / 4)][column + (lane_index() % 4 * 2)]) = {convert<Out>(pair[0]),
                                                                                   convert<Out>(pair[1])};
      }
    }
    __syncwarp();

    Out* out = static_cast<Out*>(kernel.out) + tile.out_offset + (first_row() * kernel.n) + first_column();
    const auto rows = static_cast<int>(std::min<int64_t>(tile.m - first_row(), kWarpTile));
    const auto columns = static_cast<int>(std::min<int64_t>(tile.n - first_column(), kWarpTile));
    const auto copy_as = [&]<class Cell>() {
      constexpr int kPerRow = kWarpTile / Cell::kCount;
#pragma unroll 4
      for (int i = lane_index(); i < rows * kPerRow; i += kWarpThreads) {
        const int row = i / kPerRow;
        const int column = i % kPerRow * Cell::kCount;
        if (column >= columns) continue;
        *reinterpret_cast<Cell*>(out + (row * kernel.n) + column) =
            *reinterpret_cast<Cell*>(&staged[row][column]);
      }
    };
    if (kernel.n % Pack<Out>::kCount == 0 && is_aligned(kernel.out)) {
      copy_as.template operator()<Pack<Out>>();
    } else {
      copy_as.template operator()<Pack<Out, 1>>();
    }
  }
};

// What a warp multiplies for 16 of the depth.
struct Slice {
  ptx::Fragment a[kFragments], b[kFragments];

  template <class A, class B>
  __device__ void load(const A& left, const B& right, int stage, int slice) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int across = i * kFragmentSide;
      a[i] = left.template fragment<true>(stage, WarpSums::first_row() + across, slice * kFragmentSide);
      b[i] = right.template fragment<false>(stage, WarpSums::first_column() + across, slice * kFragmentSide);
    }
  }

  template <class T>
  __device__ void add_to(WarpSums& sums) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        const uint32_t* halves = &b[j / 2].quarters[j % 2 * 2];
        ptx::multiply_add<T>(sums.blocks[i][j], a[i], halves[0], halves[1]);
      }
    }
  }
};

// Global memory is read kStages - 1 steps ahead, and shared memory one slice ahead.
template <class T, class A, class B>
__device__ WarpSums multiply_run(A& left, B& right, int depth) {
  int unfetched = depth;
  const auto fetch = [&](int stage) {
    if (unfetched > 0) {
      const int step = min(unfetched, kDepth);
      left.fetch(stage, step);
      right.fetch(stage, step);
    }
    ptx::commit_copies();
    unfetched -= kDepth;
  };
  const auto await_next_stage = [] {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();
  };

  WarpSums sums;
  if (depth == 0) return sums;
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  await_next_stage();
  Slice slices[2];
  slices[0].load(left, right, 0, 0);

  int reading = 0;
  int spare = kStages - 1;
  while (unfetched > -(kStages - 1) * kDepth) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == kSlices - 1) {
        await_next_stage();
        spare = reading;
        reading = reading == kStages - 1 ? 0 : reading + 1;
      }
      slices[(slice + 1) % 2].load(left, right, reading, (slice + 1) % kSlices);
      if (slice == 0) fetch(spare);
      slices[slice % 2].add_to<T>(sums);
    }
  }
  __syncthreads();  // The stages are free for another use.
  return sums;
}

// Tensor cores round toward zero as they add, which would shrink a very long sum by whole percents. So it is
// cut into runs, whose totals wait in local memory.
template <class T, class A, class B>
__device__ WarpSums multiply(A left, B right, int64_t depth) {
  constexpr int kLongestRun = 256 * kDepth;
  volatile float earlier[WarpSums::kCount];
  for (int64_t done = 0;; done += kLongestRun) {
    WarpSums sums =
        multiply_run<T>(left, right, static_cast<int>(std::min<int64_t>(depth - done, kLongestRun)));
    if (depth <= kLongestRun) return sums;
#pragma unroll
    for (int i = 0; i < WarpSums::kCount; ++i) {
      if (done > 0) sums[i] += earlier[i];
      earlier[i] = sums[i];
    }
    if (depth - done <= kLongestRun) return sums;
  }
}

template <class T, bool AColumnMajor, bool BColumnMajor, bool Aligned>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    gmm_mma(const __grid_constant__ GmmKernel kernel) {
  extern __shared__ __align__(128) std::byte shared[];
  TileCursor<kTile> cursor(kernel);
  Product tile;
  for (int64_t number = blockIdx.x; cursor.find(number, tile); number += gridDim.x) {
    const Operand<!AColumnMajor, Aligned> left(kernel.a, tile.a_offset, tile.m, shared);
    const Operand<BColumnMajor, Aligned> right(kernel.b, tile.b_offset, tile.n, shared + kPanelBytes);
    const WarpSums sums = multiply<T>(left, right, tile.k);
    if (AColumnMajor && kernel.out_dtype == f32) {
      sums.store<float>(kernel, tile, shared);
    } else {
      sums.store<T>(kernel, tile, shared);
    }
    __syncthreads();  // Stores pass through the stages.
  }
}

bool has_aligned_lines(const Matrices& matrices) {
  return is_aligned(matrices.data) && matrices.leading_stride % Chunk::kCount == 0 &&
         matrices.batch_stride % Chunk::kCount == 0;
}

template <class T, bool Aligned>
auto kernel_for_layout(const GmmKernel& kernel) {
  if (kernel.split == GmmKernel::Split::depth) return gmm_mma<T, true, false, Aligned>;
  return kernel.b.column_major ? gmm_mma<T, false, true, Aligned> : gmm_mma<T, false, false, Aligned>;
}

}  // namespace

void launch_gmm_on_tensor_cores(Gpu device, const GmmKernel& kernel) {
  const Grid grid{TileCursor<kTile>::blocks(device, kernel, kBlocksPerMultiprocessor), kThreads,
                  kStages * kStageBytes};
  const bool aligned = has_aligned_lines(kernel.a) && has_aligned_lines(kernel.b);
  visit_among<BFloat16, Half>(kernel.dtype, [&]<class T>() {
    launch_grid(device, grid,
                aligned ? kernel_for_layout<T, true>(kernel) : kernel_for_layout<T, false>(kernel), kernel);
  });
}

}  // namespace backreel::detail::gpu

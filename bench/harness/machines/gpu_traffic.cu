#include "bench/harness/machines/gpu_traffic.h"

namespace bench {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;
constexpr size_t kVectorsPerBlock = kThreads * kVectorsPerThread;

struct Range {
  explicit Range(std::span<std::byte> bytes)
      : vectors(reinterpret_cast<uint4*>(bytes.data())),
        count(bytes.size() / sizeof(uint4)),
        blocks((count + kVectorsPerBlock - 1) / kVectorsPerBlock) {}

  uint4* vectors;
  size_t count, blocks;
};

// Neighbouring threads take neighbouring vectors.
__device__ size_t position(size_t block, int turn) {
  return (block * kVectorsPerBlock) + (turn * kThreads) + threadIdx.x;
}

// A store that hardly ever happens keeps the compiler from dropping the loads.
__device__ unsigned lucky_checksum;

// All of a thread's loads are issued before the first is used.
__device__ void load(const Range& range, size_t block) {
  uint4 loaded[kVectorsPerThread] = {};
#pragma unroll
  for (int turn = 0; turn < kVectorsPerThread; ++turn) {
    if (position(block, turn) < range.count) loaded[turn] = __ldcs(range.vectors + position(block, turn));
  }
  unsigned checksum = 0;
#pragma unroll
  for (const uint4& vector : loaded) checksum ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  if (checksum == 0x9e3779b9) atomicXor(&lucky_checksum, checksum);
}

__device__ void zero(const Range& range, size_t block) {
#pragma unroll
  for (int turn = 0; turn < kVectorsPerThread; ++turn) {
    if (position(block, turn) < range.count) range.vectors[position(block, turn)] = uint4{};
  }
}

// The ranges share the grid, one after another.
__global__ void __launch_bounds__(kThreads)
    traffic(const Range read, const Range also_read, const Range written) {
  const size_t block = blockIdx.x;
  if (block < read.blocks) {
    load(read, block);
  } else if (block < read.blocks + also_read.blocks) {
    load(also_read, block - read.blocks);
  } else {
    zero(written, block - read.blocks - also_read.blocks);
  }
}

}  // namespace

cudaError_t launch_traffic(std::span<std::byte> read, std::span<std::byte> also_read,
                           std::span<std::byte> written, cudaStream_t stream) {
  const Range ranges[] = {Range(read), Range(also_read), Range(written)};
  const size_t blocks = ranges[0].blocks + ranges[1].blocks + ranges[2].blocks;
  traffic<<<blocks == 0 ? 1 : blocks, kThreads, 0, stream>>>(ranges[0], ranges[1], ranges[2]);
  return cudaGetLastError();
}

}  // namespace bench

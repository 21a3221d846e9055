// Each block loads or zeroes 16 KiB of one range, and each thread four 16-byte vectors of that, coalesced.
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

__device__ size_t position(size_t block, int i) {
  return (block * kVectorsPerBlock) + (i * kThreads) + threadIdx.x;
}

// A store that hardly ever happens keeps the compiler from dropping the loads.
__device__ unsigned checksum_sink;

// All of a thread's loads are issued before the first is used.
__device__ void load(const Range& range, size_t block) {
  uint4 loaded[kVectorsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (position(block, i) < range.count) loaded[i] = __ldcs(range.vectors + position(block, i));
  }
  unsigned checksum = 0;
#pragma unroll
  for (const uint4& vector : loaded) checksum ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  if (checksum == 0x9e3779b9) atomicXor(&checksum_sink, checksum);
}

__device__ void zero(const Range& range, size_t block) {
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    if (position(block, i) < range.count) range.vectors[position(block, i)] = uint4{};
  }
}

// The grid has the blocks of `read`, then those of `also_read`, then those of `written`.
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

// One warp hashes each 4 KiB piece: its lanes mix and sum 16-byte loads, and lane 0 stores or compares.
#include "core/kernels/fingerprint_params.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/warp.cuh"

namespace backreel::detail {
namespace {

using namespace gpu;

constexpr int kThreads = 64;  // Small blocks spread a small buffer over more SMs.

// Each step is invertible, so a change to one word always changes the sum.
__device__ uint64_t mix(uint64_t word, int position) {
  const uint64_t spread = (word + (0x9e3779b97f4a7c15 * (position + 1))) * 0xd6e8feb86659fd93;
  return spread ^ (spread >> 32);
}

__global__ void __launch_bounds__(kThreads) hash_pieces(const FingerprintParams params) {
  constexpr int64_t kPiece = FingerprintParams::kPieceBytes;
  pdl_sync();
  const int64_t piece = reversed_thread_index() / kWarpThreads;
  const int64_t left = params.bytes - (piece * kPiece);
  if (left <= 0) return;
  const char* first = static_cast<const char*>(params.data) + (piece * kPiece);
  const uint64_t earlier = params.compares ? params.hashes[piece] : 0;
  uint64_t hash = 0;
  if (left >= kPiece) {
#pragma unroll
    for (int step = 0; step < static_cast<int>(kPiece / sizeof(ulonglong2) / kWarpThreads); ++step) {
      const int at = (step * kWarpThreads) + lane_index();
      const ulonglong2 words = reinterpret_cast<const ulonglong2*>(first)[at];
      hash += mix(words.x, 2 * at) + mix(words.y, (2 * at) + 1);
    }
  } else {
    for (int at = lane_index(); at < left / 2; at += kWarpThreads) {
      hash += mix(reinterpret_cast<const uint16_t*>(first)[at], at);
    }
  }
  hash = warp_reduce<kWarpThreads>(hash, [](uint64_t a, uint64_t b) { return a + b; });
  if (lane_index() > 0) return;
  if (!params.compares) params.hashes[piece] = hash;
  if (params.compares && hash != earlier) params.differs.raise(0);
}

}  // namespace

void FingerprintParams::run(Gpu device) const {
  const int64_t blocks = divide_up(divide_up(bytes, kPieceBytes) * kWarpThreads, kThreads);
  launch_grid(device, {.blocks = blocks, .threads = kThreads, .pdl = true}, hash_pieces, *this);
}

}  // namespace backreel::detail

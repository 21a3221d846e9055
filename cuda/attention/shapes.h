#pragma once

#include <array>
#include <cstdint>

// The tile shapes that attention's tensor-core kernels are compiled for. A call takes the first that fits.
namespace backreel::detail::gpu {

// Of shared memory, for what a block knows of its tile.
constexpr int kBlockStateBytes = 256;

struct ForwardShape {
  int width;  // D and Dv are padded to it.
  int warp_rows, warp_keys;
  // Whether its warps share the rows and divide the keys, and not the reverse.
  bool is_for_decoding = false;

  static constexpr int kWarps = 4, kBlocksPerSm = 2;

  constexpr int rows() const { return is_for_decoding ? warp_rows : kWarps * warp_rows; }
  constexpr int keys() const { return is_for_decoding ? kWarps * warp_keys : warp_keys; }
  // Q, and two stages of K and V.
  constexpr int shared_bytes() const { return ((rows() + (4 * keys())) * width * 2) + kBlockStateBytes; }
};

inline constexpr std::array kForwardShapes{
    ForwardShape{.width = 64, .warp_rows = 16, .warp_keys = 32, .is_for_decoding = true},
    ForwardShape{.width = 64, .warp_rows = 32, .warp_keys = 64},
    ForwardShape{.width = 128, .warp_rows = 16, .warp_keys = 16, .is_for_decoding = true},
    ForwardShape{.width = 128, .warp_rows = 32, .warp_keys = 64},
    ForwardShape{.width = 256, .warp_rows = 16, .warp_keys = 32},
};

struct BackwardShape {
  int width;
  int warp_keys, queries;

  static constexpr int kWarpPairs = 4, kBlocksPerSm = 1;

  constexpr int keys() const { return kWarpPairs * warp_keys; }
  // K and V, and two stages of Q, dY, dS and the rows' state.
  constexpr int shared_bytes() const {
    return (2 * keys() * width * 2) + (2 * queries * ((((2 * width) + keys()) * 2) + 16)) + kBlockStateBytes;
  }
};

inline constexpr std::array kBackwardShapes{
    BackwardShape{.width = 64, .warp_keys = 32, .queries = 64},
    BackwardShape{.width = 128, .warp_keys = 32, .queries = 64},
    // For cards with 99 KiB of shared memory.
    BackwardShape{.width = 128, .warp_keys = 16, .queries = 32},
    BackwardShape{.width = 256, .warp_keys = 16, .queries = 32},
};

// Hopper's kernels have one block to an SM. A consumer warpgroup has 64 rows, or in backward 64 keys. Forward
// gains more from another warpgroup than from a longer step, so it has as many as the registers allow.
struct HopperForwardShape {
  int width;
  int warpgroups, keys, stages;

  constexpr int rows() const { return 64 * warpgroups; }
};

inline constexpr std::array kHopperForwardShapes{
    HopperForwardShape{.width = 64, .warpgroups = 4, .keys = 64, .stages = 6},
    HopperForwardShape{.width = 128, .warpgroups = 3, .keys = 80, .stages = 3},
};

struct HopperBackwardShape {
  int width;

  static constexpr int kWarpgroups = 2, kKeys = 64 * kWarpgroups;

  // So that each warpgroup has 64 x 64 of a step's dQ.
  constexpr int queries() const { return 64 * kKeys / width; }
};

inline constexpr std::array kHopperBackwardShapes{HopperBackwardShape{64}, HopperBackwardShape{128}};

// The plain kernels' rows and keys.
constexpr int kPlainAttentionTile = 64;

}  // namespace backreel::detail::gpu

#pragma once

#include <array>
#include <cstdint>

// The tile shapes that attention's tensor-core kernels are compiled for. A call takes the first that fits.
namespace backreel::detail::gpu {

// Of shared memory, for what a block knows of its tile.
constexpr int kBlockStateBytes = 256;

struct ForwardShape {
  int width;  // D and Dv are padded to it.
  int warps, warp_rows, keys;
  int blocks_per_sm;  // That the registers must allow.

  constexpr int rows() const { return warps * warp_rows; }
  constexpr bool is_for_decoding() const { return warps == 1; }
  // Q, and two stages of K and V.
  constexpr int shared_bytes() const { return ((rows() + (4 * keys)) * width * 2) + kBlockStateBytes; }
};

inline constexpr std::array kForwardShapes{
    ForwardShape{.width = 64, .warps = 1, .warp_rows = 16, .keys = 64, .blocks_per_sm = 8},
    ForwardShape{.width = 64, .warps = 4, .warp_rows = 32, .keys = 64, .blocks_per_sm = 2},
    ForwardShape{.width = 128, .warps = 1, .warp_rows = 16, .keys = 64, .blocks_per_sm = 8},
    ForwardShape{.width = 128, .warps = 4, .warp_rows = 32, .keys = 64, .blocks_per_sm = 2},
    ForwardShape{.width = 256, .warps = 4, .warp_rows = 16, .keys = 32, .blocks_per_sm = 2},
};

struct BackwardShape {
  int width;
  int warp_pairs, warp_keys, queries;
  int blocks_per_sm;

  constexpr int keys() const { return warp_pairs * warp_keys; }
  // K and V, and two stages of Q, dY, dS and the rows' state.
  constexpr int shared_bytes() const {
    return (2 * keys() * width * 2) + (2 * queries * ((((2 * width) + keys()) * 2) + 16)) + kBlockStateBytes;
  }
};

inline constexpr std::array kBackwardShapes{
    BackwardShape{.width = 64, .warp_pairs = 4, .warp_keys = 32, .queries = 64, .blocks_per_sm = 1},
    BackwardShape{.width = 128, .warp_pairs = 4, .warp_keys = 32, .queries = 64, .blocks_per_sm = 1},
    // For cards with 99 KiB of shared memory.
    BackwardShape{.width = 128, .warp_pairs = 4, .warp_keys = 16, .queries = 32, .blocks_per_sm = 1},
    BackwardShape{.width = 256, .warp_pairs = 4, .warp_keys = 16, .queries = 32, .blocks_per_sm = 1},
};

// The plain kernels' rows and keys.
constexpr int kPlainAttentionTile = 64;

}  // namespace backreel::detail::gpu

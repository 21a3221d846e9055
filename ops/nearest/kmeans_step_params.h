#pragma once

#include <backreel/dtype.h>

#include <algorithm>

#include "ops/common/range.h"

// The half of Lloyd's step that follows `nearest`.
namespace backreel::detail {

// A stable sort of the rows by their clusters.
struct MembersParams {
  int64_t points, clusters;    // Each at least 1.
  const int64_t* assignments;  // [points]
  int64_t* rows;               // [points]: the result. An index into it is a position.
  int64_t* starts;             // [clusters + 1]: each cluster's first position, and then `points`.

  BACKREEL_HOST_DEVICE Range positions_of(int64_t cluster) const {
    return {starts[cluster], starts[cluster + 1]};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

// Moves each centre that has members to their mean. That is the first member, the pivot, plus the mean of the
// differences from it, so equal points give that point and an offset costs no precision.
//
// A cluster's members are cut into runs, and its runs into groups. A run's sum adds its differences in order,
// a group's adds its runs' sums, and the cluster's adds its groups'. All are in f64. Three passes share this
// work, however large one cluster is: the runs, the later groups, and then each cluster, which sums its first
// group itself. The CPU leaves a cluster's first run to it too.
struct MeansParams {
  static constexpr int64_t kRunLength = 64;

  // A run or a group that is not its cluster's first.
  struct Piece {
    Range positions;
    int64_t pivot;  // A position too.
  };

  DType dtype;
  const void* x;  // Dense [members.points, features].
  int64_t features;
  MembersParams members;
  double* sums;   // A workspace, [later_pieces(kRunLength), features].
  void* centres;  // [members.clusters, features]
  int64_t step;
  int64_t* last_move;  // Gets `step` if any centre changes.

  // In members. With few points all of a cluster is one group, which saves a pass.
  BACKREEL_HOST_DEVICE int64_t group_length() const { return members.points <= 16384 ? 16384 : 4096; }

  // Later pieces start at least `length` apart, and none before that position. So each window of that many
  // positions, after the first, holds the start of at most one.
  int64_t later_pieces(int64_t length) const { return (members.points - 1) / length; }

  // Its size is not positive if the window has none, or lies past the end.
  BACKREEL_HOST_DEVICE Piece later_piece(int64_t index, int64_t length) const {
    const int64_t window = (index + 1) * length;
    if (window >= members.points) return {};
    const Range cluster = members.positions_of(members.assignments[members.rows[window]]);
    const int64_t begin = cluster.begin + round_up(window - cluster.begin, length);
    return {{begin, begin == cluster.begin ? begin : std::min(begin + length, cluster.end)}, cluster.begin};
  }

  // Of the later run that starts here. A later group's sum replaces that of its first run.
  BACKREEL_HOST_DEVICE double* sums_at(int64_t position) const {
    return sums + (((position / kRunLength) - 1) * features);
  }

  static BACKREEL_HOST_DEVICE Range first_piece(Range cluster, int64_t length) {
    return {cluster.begin, cluster.clamp(cluster.begin + length)};
  }

  void run(Cpu) const;
  void run(Gpu) const;
};

}  // namespace backreel::detail

#include <algorithm>
#include <atomic>

#include "core/cpu/parallel.h"
#include "core/cpu/prefetcher.h"
#include "core/cpu/vectorised.h"
#include "core/cpu/workspace.h"
#include "core/kernels/convert.h"
#include "core/kernels/visit_dtype.h"
#include "ops/nearest/kmeans_step_params.h"

namespace backreel::detail {
namespace {

constexpr int64_t kRunLength = MeansParams::kRunLength;

template <class T>
const T* member_at(const MeansParams& params, int64_t position) {
  return static_cast<const T*>(params.x) + (params.members.rows[position] * params.features);
}

// The hardware cannot guess which row comes next, but follows a long one by itself.
template <class T>
void prefetch_later_member(const MeansParams& params, int64_t position) {
  constexpr int64_t kMembersAhead = 16;
  constexpr uintptr_t kLineBytes = cpu::Prefetcher::kLineBytes;
  const auto first = reinterpret_cast<uintptr_t>(
      member_at<T>(params, std::min(position + kMembersAhead, params.members.points - 1)));
  const uintptr_t end = first + std::min<uintptr_t>(params.features * sizeof(T), 8 * kLineBytes);
  for (uintptr_t line = first - (first % kLineBytes); line < end; line += kLineBytes)
    cpu::prefetch_line(line);
}

template <class T>
void sum_run(const MeansParams& params, const MeansParams::Piece& run, double* sums) {
  std::fill_n(sums, params.features, 0);
  cpu::vectorised<cpu::kIsF32<T>>([params, run, sums] {
    const T* pivot = member_at<T>(params, run.pivot);
    for (int64_t position = run.positions.begin; position < run.positions.end; ++position) {
      prefetch_later_member<T>(params, position);
      const T* member = member_at<T>(params, position);
      BACKREEL_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < params.features; ++i) {
        sums[i] += convert<double>(member[i]) - convert<double>(pivot[i]);
      }
    }
  });
}

// Adds the sums of all the pieces of `whole` but its first.
void add_later_pieces(const MeansParams& params, Range whole, int64_t length, double* sums) {
  for (int64_t position = whole.begin + length; position < whole.end; position += length) {
    const double* terms = params.sums_at(position);
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < params.features; ++i) sums[i] += terms[i];
  }
}

// Returns whether the centre changed.
template <class T>
bool move_centre(const MeansParams& params, int64_t cluster, double* sums) {
  const Range members = params.members.positions_of(cluster);
  if (members.size() == 0) return false;
  sum_run<T>(params, {MeansParams::first_piece(members, kRunLength), members.begin}, sums);
  add_later_pieces(params, MeansParams::first_piece(members, params.group_length()), kRunLength, sums);
  add_later_pieces(params, members, params.group_length(), sums);

  const T* pivot = member_at<T>(params, members.begin);
  T* centre = static_cast<T*>(params.centres) + (cluster * params.features);
  bool moved = false;
  for (int64_t i = 0; i < params.features; ++i) {
    const T mean = convert<T>(convert<double>(pivot[i]) + (sums[i] / static_cast<double>(members.size())));
    moved |= widen(mean) != widen(centre[i]);
    centre[i] = mean;
  }
  return moved;
}

}  // namespace

void MeansParams::run(Cpu /*cpu*/) const {
  cpu::parallel_for_each(later_pieces(kRunLength), kRunLength * features, [&](int64_t index) {
    const Piece piece = later_piece(index, kRunLength);
    if (piece.positions.size() <= 0) return;
    visit_float(dtype, [&]<class T>() { sum_run<T>(*this, piece, sums_at(piece.positions.begin)); });
  });
  cpu::parallel_for_each(later_pieces(group_length()), kRunLength * features, [&](int64_t index) {
    const Range group = later_piece(index, group_length()).positions;
    if (group.size() > 0) add_later_pieces(*this, group, kRunLength, sums_at(group.begin));
  });

  std::atomic<bool> any_moved = false;
  const int64_t grain =
      cpu::grain_for(features * std::min(members.points / members.clusters + 4, kRunLength));
  cpu::parallel_for(members.clusters, grain, [&](int64_t begin, int64_t end) {
    cpu::Workspace<double> workspace;
    double* own_sums = workspace.take(features);
    bool moved = false;
    for (int64_t cluster = begin; cluster < end; ++cluster) {
      visit_float(dtype, [&]<class T>() { moved |= move_centre<T>(*this, cluster, own_sums); });
    }
    if (moved) any_moved = true;
  });
  if (any_moved) *last_move = step;
}

}  // namespace backreel::detail

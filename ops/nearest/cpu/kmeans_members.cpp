#include <algorithm>
#include <utility>
#include <vector>

#include "core/cpu/parallel.h"
#include "ops/nearest/kmeans_step_params.h"

// A counting sort, in which a task counts and then places one segment of the rows.
namespace backreel::detail {

void MembersParams::run(Cpu /*cpu*/) const {
  // One thread scans the counts, so there are far fewer of them than rows.
  const int64_t segment_rows = std::max(cpu::grain_for(1), 32 * clusters);
  const int64_t segments = divide_up(points, segment_rows);
  const int64_t stride = clusters + 16;  // No two segments share a cache line.
  std::vector<int64_t> table(segments * stride);
  cpu::parallel_for(points, segment_rows, [&](int64_t begin, int64_t end) {
    int64_t* counts = &table[begin / segment_rows * stride];
    for (int64_t row = begin; row < end; ++row) ++counts[assignments[row]];
  });
  int64_t position = 0;
  for (int64_t cluster = 0; cluster < clusters; ++cluster) {
    starts[cluster] = position;
    for (int64_t segment = 0; segment < segments; ++segment) {
      const int64_t count = std::exchange(table[(segment * stride) + cluster], position);
      position += count;
    }
  }
  starts[clusters] = points;
  cpu::parallel_for(points, segment_rows, [&](int64_t begin, int64_t end) {
    int64_t* next = &table[begin / segment_rows * stride];
    for (int64_t row = begin; row < end; ++row) rows[next[assignments[row]]++] = row;
  });
}

}  // namespace backreel::detail

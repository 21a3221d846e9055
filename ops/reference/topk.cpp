#include <backreel/reference.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/reference/host_values.h"

namespace backreel::reference {
namespace {

bool ranks_above(double a, double b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// Up to k positions from [begin, end), best first.
std::vector<int64_t> best_positions(const double* scores, int64_t begin, int64_t end, int64_t k,
                                    bool largest) {
  std::vector<int64_t> positions(std::max<int64_t>(end - begin, 0));
  std::iota(positions.begin(), positions.end(), begin);
  const int64_t kept = std::min<int64_t>(k, std::ssize(positions));
  std::partial_sort(positions.begin(), positions.begin() + kept, positions.end(), [&](int64_t i, int64_t j) {
    if (ranks_above(scores[i], scores[j])) return largest;
    return ranks_above(scores[j], scores[i]) ? !largest : i < j;
  });
  positions.resize(kept);
  return positions;
}

}  // namespace

Tensor topk_selector(const Tensor& scores, const Tensor& starts, const Tensor& ends, int64_t k) {
  constexpr Checks check("reference::topk_selector");
  check.rank("scores", scores, 4, "[batch, seq, kv, groups]");
  const Shape queries{scores.size(0), scores.size(1)};
  const int64_t length = scores.size(2);
  const int64_t groups = scores.size(3);
  check.that(k >= 0, "k must be 0 or more, but is ", k);
  const std::vector<int64_t> first = integers_or(check, "starts", starts, queries, 0);
  const std::vector<int64_t> last = integers_or(check, "ends", ends, queries, length);

  const HostMatrix rows(scores.detach().transpose(2, 3));
  Tensor out = full({queries[0], queries[1], groups, k}, -1, {.dtype = i32});
  for (int64_t row = 0; row < rows.matrix().rows(); ++row) {
    const auto clip = [&](const std::vector<int64_t>& bounds) {
      return std::clamp<int64_t>(bounds[row / groups], 0, length);
    };
    std::vector<int64_t> positions =
        best_positions(rows.matrix().row(row).data(), clip(first), clip(last), k, true);
    std::ranges::sort(positions);
    std::ranges::copy(positions, out.data<int32_t>() + (row * k));
  }
  return out;
}

TopK topk(const Tensor& x, int64_t k, const TopKOptions& options) {
  constexpr Checks check("reference::topk");
  const int axis = check.axis(options.dim, x);
  check.that(k >= 0 && k <= x.size(axis), "k must be from 0 to ", x.size(axis), ", but is ", k);

  const HostMatrix rows(x.detach().transpose(axis, -1));
  std::vector<int64_t> indices;
  std::vector<double> values;
  for (int64_t row = 0; row < rows.matrix().rows(); ++row) {
    const double* scores = rows.matrix().row(row).data();
    std::vector<int64_t> positions = best_positions(scores, 0, x.size(axis), k, options.largest);
    if (!options.sorted) std::ranges::sort(positions);
    for (const int64_t position : positions) {
      indices.push_back(position);
      values.push_back(scores[position]);
    }
  }
  Shape shape = rows.tensor().shape();
  shape[shape.size() - 1] = k;
  return {.values = tensor(values, shape).transpose(axis, -1).contiguous(),
          .indices = tensor(indices, shape).transpose(axis, -1).contiguous()};
}

}  // namespace backreel::reference

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/parallel.h"
#include "nearest_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {
namespace {

// Each distance must be summed in feature order, so the vector lanes run across points instead.
constexpr int64_t kPoints = 16;
constexpr int64_t kQueries = 64;

// Finds the nearest point for queries that share their candidates.
template <class T>
void search(const NearestKernel& kernel, Range queries, Range candidates) {
  const int64_t features = kernel.features;
  const T* x = static_cast<const T*>(kernel.x) + (queries.begin * features);
  std::vector<double> wide_x(queries.size() * features);
  std::transform(x, x + wide_x.size(), wide_x.begin(), convert<double, T>);
  std::vector<std::array<double, kPoints>> by_feature(features);
  std::array<Closest, kQueries> closest;

  for (int64_t first = candidates.begin; first < candidates.end; first += kPoints) {
    const int64_t points = std::min(kPoints, candidates.end - first);
    for (int64_t point = 0; point < points; ++point) {
      const T* y = static_cast<const T*>(kernel.y) + ((first + point) * features);
      for (int64_t f = 0; f < features; ++f) by_feature[f][point] = convert<double>(y[f]);
    }
    for (int64_t query = 0; query < queries.size(); ++query) {
      std::array<double, kPoints> distances{};
      for (int64_t f = 0; f < features; ++f) {
        const double coordinate = wide_x[(query * features) + f];
#pragma omp simd
        for (int64_t point = 0; point < kPoints; ++point) {
          const double difference = coordinate - by_feature[f][point];
          distances[point] += difference * difference;
        }
      }
      for (int64_t point = 0; point < points; ++point) {
        if (distances[point] > closest[query].distance) continue;
        closest[query].offer(distances[point], first + point);
      }
    }
  }
  for (int64_t query = 0; query < queries.size(); ++query) {
    kernel.answer(queries.begin + query, closest[query]);
  }
}

}  // namespace

void NearestKernel::run(Cpu /*cpu*/) const {
  visit_float(dtype, [this]<class T>() {
    cpu::parallel_for(batch_x.rows, kQueries, [this](int64_t begin, int64_t end) {
      while (begin < end) {
        const Range queries{begin, std::min(end, batch_x.rows_with(batch_x[begin]).end)};
        search<T>(*this, queries, candidates(begin));
        begin = queries.end;
      }
    });
  });
}

}  // namespace backreel::detail

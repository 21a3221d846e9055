#include <algorithm>
#include <array>
#include <vector>

#include "cpu/parallel.h"
#include "cross_entropy_kernel.h"
#include "product_kernel.h"
#include "rms_norm_kernel.h"
#include "routing_kernel.h"
#include "softmax_kernel.h"
#include "token_mix_kernel.h"

namespace backreel::detail {
namespace {

template <class T>
struct Row {
  const T* elements;

  Wide<T> operator[](int64_t i) const { return widen(elements[i]); }
};

template <class T>
struct RowOrZeros {
  const T* elements;

  Wide<T> operator[](int64_t i) const { return elements == nullptr ? 0 : widen(elements[i]); }
};

// A team of one thread.
template <class T>
struct Solo {
  int64_t width;
  double* column_sums;  // Null if they are not wanted.

  static bool is_leader() { return true; }

  Row<T> load(const void* matrix, int64_t row) const {
    return {static_cast<const T*>(matrix) + (row * width)};
  }
  RowOrZeros<T> load_or_zeros(const void* matrix, int64_t row) const {
    return {matrix == nullptr ? nullptr : load(matrix, row).elements};
  }

  void store(void* matrix, int64_t row, const auto& value) const {
    T* out = static_cast<T*>(matrix) + (row * width);
    for (int64_t i = 0; i < width; ++i) out[i] = convert<T>(value(i));
  }

  void add_to_columns(const auto& term) const {
    if (column_sums == nullptr) return;
    for (int64_t i = 0; i < width; ++i) column_sums[i] += term(i);
  }

  // Four running sums hide the adder's latency.
  double sum(const auto& term) const {
    std::array<double, 4> sums{};
    int64_t i = 0;
    for (; i + 4 <= width; i += 4) {
      for (int64_t lane = 0; lane < 4; ++lane) sums[lane] += term(i + lane);
    }
    for (; i < width; ++i) sums[0] += term(i);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  auto max(const auto& term) const {
    auto peak = term(0);
    for (int64_t i = 1; i < width; ++i) peak = std::max(peak, term(i));
    return peak;
  }
};

}  // namespace

// Each chunk of rows has column sums of its own, so their order does not depend on the threads.
template <class Family>
void RowKernel<Family>::run(Cpu cpu) const {
  constexpr int64_t kMostParts = 64;
  const bool sums_columns = column_sums().out != nullptr;
  const int64_t grain = std::max(cpu::grain_for(4 * width), sums_columns ? divide_up(rows, kMostParts) : 1);
  const int64_t parts = divide_up(rows, grain);
  std::vector<double> partial_sums(sums_columns ? parts * width : 0);
  visit([&]<class Typed>(const Typed& function) {
    cpu::parallel_for(rows, grain, [&](int64_t begin, int64_t end) {
      const Typed local = function;  // No store can change a copy, so its fields stay in registers.
      Solo<typename Typed::Element> team{width,
                                         sums_columns ? &partial_sums[begin / grain * width] : nullptr};
      for (int64_t row = begin; row < end; ++row) local(team, row);
    });
  });
  if (sums_columns) add_up(cpu, f64, partial_sums.data(), parts);
}

template void RowKernel<Softmax>::run(Cpu) const;
template void RowKernel<SoftmaxGradient>::run(Cpu) const;
template void RowKernel<CrossEntropy>::run(Cpu) const;
template void RowKernel<CrossEntropyGradient>::run(Cpu) const;
template void RowKernel<RmsNorm>::run(Cpu) const;
template void RowKernel<RmsNormGradient>::run(Cpu) const;
template void RowKernel<ProductGradients>::run(Cpu) const;
template void RowKernel<SpreadToRows>::run(Cpu) const;
template void RowKernel<TokenMix>::run(Cpu) const;
template void RowKernel<TokenMixGradient>::run(Cpu) const;

}  // namespace backreel::detail

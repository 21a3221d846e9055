#pragma once

#include "core/cpu/simd/vectors.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/range.h"

BACKREEL_VECTOR_CODE_BEGIN
namespace backreel::detail::cpu::BACKREEL_LEVEL {

template <class T>
void widen_to_f64(const void* data, int64_t offset, int64_t count, double* to) {
  const T* from = static_cast<const T*>(data) + offset;
  if constexpr (NarrowFloat<T>) {
    for (; count >= kLanes<float>; count -= kLanes<float>, from += kLanes<float>, to += kLanes<float>) {
      std::array<float, kLanes<float>> wide;
      store(wide.data(), load_wide(from));
      for (size_t i = 0; i < wide.size(); ++i) to[i] = wide[i];
    }
    count %= kLanes<float>;  // Tells the compiler that the rest is not worth vectorising.
  }
  for (int64_t i = 0; i < count; ++i) to[i] = convert<double>(from[i]);
}

// The queries or the points, of any dtype, read as f64.
class PointCloud {
 public:
  PointCloud(const void* data, DType dtype, int64_t features) : data_(data), features_(features) {
    visit_float(dtype, [this]<class T>() { widen_ = widen_to_f64<T>; });
  }

  void read(int64_t row, double* to) const { widen_(data_, row * features_, features_, to); }

  // Into a dense [rows, features].
  void read(Range rows, Range features, double* to) const {
    if (features.size() == features_) {
      return widen_(data_, rows.begin * features_, rows.size() * features_, to);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, to += features.size()) {
      widen_(data_, (row * features_) + features.begin, features.size(), to);
    }
  }

 private:
  const void* data_;
  int64_t features_;
  void (*widen_)(const void* data, int64_t offset, int64_t count, double* to) = nullptr;
};

// The squared distance, summed in vector order. Both rows are zero-padded to `padded` features, a multiple of
// two vectors.
inline double estimate_distance(const double* a, const double* b, int64_t padded) {
  std::array<Doubles, 2> accumulators{};
  for (int64_t f = 0; f < padded; f += 2 * kLanes<double>) {
    for (int64_t i = 0; i < 2; ++i) {
      const Doubles difference = load(a + f + (i * kLanes<double>)) - load(b + f + (i * kLanes<double>));
      accumulators[i] += difference * difference;
    }
  }
  return sum_of_lanes(accumulators[0] + accumulators[1]);
}

inline double exact_distance(const double* a, const double* b, int64_t features) {
  double sum = 0;
  for (int64_t f = 0; f < features; ++f) sum += (a[f] - b[f]) * (a[f] - b[f]);
  return sum;
}

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

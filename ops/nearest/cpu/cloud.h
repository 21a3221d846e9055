#pragma once

#include "core/cpu/prefetcher.h"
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

// What a distance sums over the features.
enum class Term { squared_difference, product, square };

template <Term Kind>
Doubles term(Doubles x, Doubles y) {
  if constexpr (Kind == Term::squared_difference) return (x - y) * (x - y);
  return Kind == Term::product ? x * y : y * y;
}

// The queries or the points, of any dtype, read as f64.
class PointCloud {
 public:
  PointCloud(const void* data, DType dtype, int64_t features) : data_(data), features_(features) {
    visit_float(dtype, [this]<class T>() {
      widen_ = widen_to_f64<T>;
      row_bytes_ = features_ * sizeof(T);
    });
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

  bool are_identical(int64_t row, int64_t other) const {
    return std::memcmp(bytes_of(row), bytes_of(other), row_bytes_) == 0;
  }

  // The hardware prefetcher takes over in a long row.
  void prefetch(int64_t row) const {
    const auto first = reinterpret_cast<uintptr_t>(bytes_of(row));
    for (int64_t i = 0; i < std::min<int64_t>(row_bytes_, 512); i += Prefetcher::kLineBytes) {
      prefetch_line(first + i);
    }
  }

 private:
  const char* bytes_of(int64_t row) const { return static_cast<const char*>(data_) + (row * row_bytes_); }

  const void* data_;
  int64_t features_, row_bytes_ = 0;
  void (*widen_)(const void* data, int64_t offset, int64_t count, double* to) = nullptr;
};

}  // namespace backreel::detail::cpu::BACKREEL_LEVEL
BACKREEL_VECTOR_CODE_END

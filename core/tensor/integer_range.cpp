#include "core/tensor/integer_range.h"

#include <backreel/creation.h>

#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>
#include <utility>

#include "core/kernels/range_check.h"
#include "core/tensor/apply.h"
#include "core/tensor/copy.h"

namespace backreel::detail {
namespace {

struct Bounds {
  int64_t min;
  uint64_t max;

  bool covers(const Bounds& other) const { return min <= other.min && max >= other.max; }
};

template <class T>
constexpr Bounds kBoundsOf{std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};

Bounds bounds_of(DType dtype) {
  Bounds bounds{};
  visit_among<int64_t, int32_t, int16_t, int8_t, uint8_t, bool>(dtype,
                                                                [&]<class T>() { bounds = kBoundsOf<T>; });
  return bounds;
}

template <class To, class From>
bool fits(From value) {
  if constexpr (std::is_integral_v<From>) {
    return std::in_range<To>(value);
  } else {
    // Both limits are powers of two, or zero, and so exact.
    constexpr double kEnd = 2.0 * static_cast<double>(uint64_t{1} << (std::numeric_limits<To>::digits - 1));
    return std::trunc(value) >= static_cast<double>(kBoundsOf<To>.min) && value < kEnd;
  }
}

template <class To>
void read_as(const Checks& check, const Tensor& source, void* host) {
  const bool is_float = is_floating_point(source.dtype());
  if constexpr (std::is_signed_v<To> || sizeof(To) == 1) {
    if (!is_float && kBoundsOf<To>.covers(bounds_of(source.dtype()))) {
      return download(host, dense(source, dtype_of<To>()));
    }
  }
  const Tensor wide = dense(source, is_float ? f64 : i64, Device::cpu());
  visit_among<double, int64_t>(wide.dtype(), [&]<class From>() {
    const From* values = wide.data<From>();
    const int64_t count = wide.numel();
    for (int64_t i = 0; i < count; ++i) {
      const From value = values[i];
      if (!fits<To>(value)) {
        check.fail(std::setprecision(17), From{value}, " is outside the range of the type asked for, ",
                   kBoundsOf<To>.min, " to ", kBoundsOf<To>.max, ". Read ", about(source),
                   " as a wider type");
      }
      // The host's type may be another of the same size, such as long long.
      const auto converted = static_cast<To>(value);
      std::memcpy(static_cast<To*>(host) + i, &converted, sizeof(To));
    }
  });
}

}  // namespace

void check_cast(const Tensor& source, DType to) {
  if (!is_integer(source.dtype()) || !is_integer(to) || source.dtype() == to) return;
  const Bounds bounds = bounds_of(to);
  if (bounds.covers(bounds_of(source.dtype()))) return;
  const Tensor values = dense(source);
  const FaultSink outside{runtime(source.device()).fault_slot(), "cast",
                          "{} is outside the range of the new dtype, {} to {}"};
  for_each_index(
      source.device(), source.numel(),
      RangeCheck{source.dtype(), values.raw_data(), bounds.min, static_cast<int64_t>(bounds.max), outside});
}

void read_integers(const Checks& check, const Tensor& source, HostType type, void* host) {
  visit_among<int64_t, int32_t, int16_t, int8_t>(type.dtype, [&]<class T>() {
    type.is_unsigned ? read_as<std::make_unsigned_t<T>>(check, source, host)
                     : read_as<T>(check, source, host);
  });
}

void refuse_beyond_i64(const char* op, uint64_t value) { Checks(op).fail("i64 cannot hold ", value); }

}  // namespace backreel::detail

#include <cmath>
#include <limits>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

constexpr const char* kOutside = "is outside the range of the type asked for";

template <class T>
void expect_limits_of(Device device) {
  using Limits = std::numeric_limits<T>;
  const auto number = [&](auto value) { return tensor({value}, {.device = device}); };
  const auto lowest = static_cast<double>(Limits::min());
  const double end = std::ldexp(1.0, Limits::digits);
  const double last = std::nextafter(end, 0);
  CHECK(number(lowest).template item<T>() == Limits::min());
  CHECK(number(last).template item<T>() == static_cast<T>(last));
  CHECK(number(-0.9F).template item<T>() == 0);
  for (const double beyond : {end, lowest - std::max(1.0, end / 1e9), kNan, kInf, -kInf}) {
    EXPECT_ERROR(number(beyond).template item<T>(), kOutside);
    EXPECT_ERROR(tensor({1.0, beyond}, {.device = device}).to_vector<T>(), kOutside);
  }
  if constexpr (sizeof(T) < sizeof(int64_t)) {
    const std::vector<T> ends{Limits::min(), Limits::max()};
    CHECK(integers({ends[0], ends[1]}, device).template to_vector<T>() == ends);
    EXPECT_ERROR(number(int64_t{ends[0]} - 1).template item<T>(), kOutside);
    EXPECT_ERROR(number(int64_t{ends[1]} + 1).template item<T>(), kOutside);
  }
}

DEVICE_TEST("integer range: item and to_vector take all that a type holds, and nothing else") {
  [&]<class... Types>() {
    (expect_limits_of<Types>(device), ...);
  }.operator()<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>();
  EXPECT_ERROR(scalar(3e9, {.device = device}).item<int>(),
               "item: 3000000000 is outside the range of the type asked for, -2147483648 to 2147483647");
  EXPECT_ERROR(integers({-1}, device).item<size_t>(), kOutside);
  EXPECT_ERROR(integers({-1}, device).to(i8).item<uint8_t>(), kOutside);
  EXPECT_ERROR(scalar(200, {.dtype = bf16, .device = device}).item<int8_t>(), kOutside);
  CHECK(scalar(2.7, {.device = device}).item<int>() == 2);
  CHECK(scalar(3e9, {.device = device}).item<bool>());
}

DEVICE_TEST("integer range: a cast between integers refuses what does not fit") {
  EXPECT_FAULT(integers({1, 3'000'000'000}, device).to(i32),
               "cast: 3000000000 is outside the range of the new dtype, -2147483648 to 2147483647");
  EXPECT_FAULT(integers({-1}, device).to(i8).to(u8), "cast: -1 is outside");
  EXPECT_FAULT(integers({128}, device).to(u8).to(i8), "cast: 128 is outside");
  EXPECT_FAULT(zeros({2}, {.dtype = i16, .device = device}).copy_(integers({-32769}, device)),
               "cast: -32769");

  // Only the elements of the view count.
  const Tensor table = integers({-128, 999, 127, 999}, device).reshape({2, 2});
  expect_values(table.select(1, 0).to(i8), {-128, 127});

  Tensor kept = ones({2}, {.dtype = u8, .device = device});
  EXPECT_ERROR(kept.copy_(tensor({7, 256})), "cast: 256 is outside");
  expect_values(kept, {1, 1});
}

CPU_TEST("integer range: unsigned arguments beyond i64 do not turn negative") {
  constexpr uint64_t kBeyond = uint64_t{1} << 63U;
  EXPECT_ERROR(tensor({kBeyond}), "tensor: i64 cannot hold 9223372036854775808");
  CHECK(tensor({kBeyond - 1}).item<uint64_t>() == kBeyond - 1);
  expect_values(tensor({kBeyond}, {.dtype = f32}), {0x1p63});
  EXPECT_ERROR(arange(kBeyond), "arange: i64 cannot hold");
  EXPECT_ERROR(arange(kBeyond, 3), "arange: i64 cannot hold");
  EXPECT_ERROR(arange(3, 0, UINT64_MAX), "arange: i64 cannot hold");
}

}  // namespace
}  // namespace backreel::testing

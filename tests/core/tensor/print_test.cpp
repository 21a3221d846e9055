#include <iomanip>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

DEVICE_TEST("printing: small tensors are shown whole") {
  const std::string on = " " + printed(device);
  CHECK(printed(floats({1, -2.5, 30, kInf}, {2, 2}, device, bf16)) ==
        "bf16[2,2]" + on + "\n[[   1, -2.5],\n [  30,  inf]]");
  CHECK(printed(leaf(floats({0.5}, {}, device))) == "f32[]" + on + " requires_grad 0.5");
  CHECK(printed(integers({0, 3}, device) > 1) == "boolean[2]" + on + " [false,  true]");
  CHECK(printed(integers({65}, device).to(u8)) == "u8[1]" + on + " [65]");
  CHECK(printed(normal({2, 0}, device)) == "f32[2,0]" + on + " []");
  CHECK(printed(Tensor{}) == "undefined");
}

DEVICE_TEST("printing: large tensors show the ends of each axis") {
  expect_contains(printed(arange(2000, {.device = device})), "[   0,    1,    2, ..., 1997, 1998, 1999]");
  expect_contains(printed(arange(2000, {.device = device}).reshape({1000, 2})),
                  " [   4,    5],\n ...,\n [1994, 1995],");
  CHECK(
      printed(ones({1}, {.device = device}).expand({int64_t{1} << 40})).ends_with("[1, 1, 1, ..., 1, 1, 1]"));
}

CPU_TEST("printing: follows the stream's precision") {
  std::ostringstream text;
  text << std::setprecision(3) << scalar(1.23456);
  CHECK(text.str() == "f32[] cpu 1.23");
}

}  // namespace
}  // namespace backreel::testing

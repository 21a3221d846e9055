#include "cuda/primitives/divisor.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

CPU_TEST("Divisor: agrees with division on either side of a multiple") {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  for_each_seed(500, [&] {
    const int64_t power = int64_t{1} << any_between(0, 62);
    const int64_t value = any_of(std::array{power, power + 1, any_between(1, power), kMax});
    const int64_t multiple = any_between(0, kMax - 1) / value * value;
    const detail::gpu::Divisor divisor(value);
    for (const int64_t dividend :
         {int64_t{0}, value - 1, value, std::max<int64_t>(multiple - 1, 0), multiple, kMax}) {
      CHECK(divisor.quotient(dividend) == dividend / value);
      CHECK(divisor.remainder(dividend) == dividend % value);
    }
  });
}

}  // namespace
}  // namespace backreel::testing

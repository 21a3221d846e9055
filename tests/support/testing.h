#pragma once

#include <backreel/backreel.h>
#include <backreel/reference.h>

#include <doctest/doctest.h>

#include <cstdint>
#include <ostream>

#include "tests/support/expect.h"
#include "tests/support/inputs.h"

// What every test file includes. Tags in a test's name select it: [cuda] needs a GPU, and [slow] leaves it
// out of the quick subset and of sanitizer runs.

namespace backreel::testing {

// With a fresh generator, so that no test depends on another. A GPU fault that is left over fails the test.
inline void run_on(Device device, void (*body)(Device)) {
  manual_seed(0);
  body(device);
  synchronize(device);
}

}  // namespace backreel::testing

#define BACKREEL_TEST_BODY(body) static void body([[maybe_unused]] ::backreel::Device device)
#define BACKREEL_TEST_ON(where, name, body) \
  TEST_CASE(name " [" #where "]") { ::backreel::testing::run_on(::backreel::Device::where(), body); }
#define BACKREEL_ONE_DEVICE_TEST(where, name, body) \
  BACKREEL_TEST_BODY(body);                         \
  BACKREEL_TEST_ON(where, name, body)               \
  BACKREEL_TEST_BODY(body)
#define BACKREEL_EVERY_DEVICE_TEST(name, body) \
  BACKREEL_TEST_BODY(body);                    \
  BACKREEL_TEST_ON(cpu, name, body)            \
  BACKREEL_TEST_ON(cuda, name, body)           \
  BACKREEL_TEST_BODY(body)

// Each opens a body that has a `device`.
#define DEVICE_TEST(name) BACKREEL_EVERY_DEVICE_TEST(name, DOCTEST_ANONYMOUS(test_body_))
#define CPU_TEST(name) BACKREEL_ONE_DEVICE_TEST(cpu, name, DOCTEST_ANONYMOUS(test_body_))
#define GPU_TEST(name) BACKREEL_ONE_DEVICE_TEST(cuda, name, DOCTEST_ANONYMOUS(test_body_))

#include "cuda/runtime/gpu_code.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::gpu::why_no_code;

CPU_TEST("a build with no code for a GPU names the CMake option that would add it") {
  CHECK(why_no_code({1}, 120, "80-real 90-real") ==
        "cuda:1 has compute capability 12.0, but this build has no code that its driver can run: it was "
        "built for 80-real 90-real. Build it again with -DCMAKE_CUDA_ARCHITECTURES=120");
}

CPU_TEST("no build is promised for a GPU before Ampere") {
  CHECK(why_no_code({0}, 75, "80") ==
        "cuda:0 has compute capability 7.5, but backreel needs 8.0 or later. Use the CPU, or another GPU");
}

}  // namespace
}  // namespace backreel::testing

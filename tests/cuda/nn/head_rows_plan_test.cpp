#include "cuda/nn/head_rows_plan.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::gpu::GpuTraits;
using detail::gpu::HeadRowsPlan;

CPU_TEST("the head's rows: a block keeps what fits in shared memory, and has the same threads on any GPU") {
  const GpuTraits hopper{
      .multiprocessors = 132, .compute_capability = 90, .shared_bytes_per_block = 227 << 10};
  const GpuTraits small{.multiprocessors = 28, .compute_capability = 86, .shared_bytes_per_block = 99 << 10};
  for (int64_t packs = 1; packs < 1 << 20; packs += (packs / 3) + 1) {
    for (const GpuTraits& gpu : {hopper, small}) {
      const auto plan = HeadRowsPlan::of(packs, gpu);
      const auto room = static_cast<size_t>(gpu.shared_bytes_per_block);
      CHECK((plan.threads % 32 == 0 && plan.threads <= 1024));
      CHECK(plan.threads == HeadRowsPlan::of(packs, hopper).threads);
      CHECK(plan.shared_bytes() <= room);
      CHECK((plan.kept_packs == packs || (plan.kept_packs < packs && plan.shared_bytes() + 512 > room)));
    }
  }
  // Two blocks share an SM, so that one loads while the other stores.
  const auto plan = HeadRowsPlan::of(50304 / 8, hopper);
  CHECK(plan.threads == 512);
  CHECK(plan.shared_bytes() <= static_cast<size_t>(hopper.shared_bytes_for_each(2)));
}

}  // namespace
}  // namespace backreel::testing

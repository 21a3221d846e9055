#include "cuda/topk/plan.h"

#include "tests/cuda/runtime/gpus.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace detail::gpu;
using namespace detail::gpu::topk;
using detail::KernelChoice;
using detail::KernelOverride;
using detail::TopKParams;
using enum TopKChoice;

// Its pointers are null, so reading a score or a window would crash.
TopKParams make_params(int64_t queries, int64_t length, int64_t k, int64_t groups = 1, DType dtype = f32) {
  TopKParams params{};
  params.dtype = dtype;
  params.outer = queries;
  params.length = length;
  params.inner = groups;
  params.k = k;
  return params;
}

TopKPlan plan_of(const TopKParams& params, const KernelOverride& forced = {}, const GpuTraits& gpu = kH100) {
  return plan_topk(params, gpu, forced);
}

CPU_TEST("top-k's plan: each regime has its kernel") {
  CHECK(plan_of(make_params(65536, 128, 8)).choice == short_rows);
  CHECK(plan_of(make_params(1, 4096, 4096, 3, f16)).choice == short_rows);
  CHECK(plan_of(make_params(5000, 4097, 8)).choice == long_rows);
  CHECK(plan_of(make_params(32768, 131072, 2048, 1, bf16)).choice == long_rows);
  CHECK(plan_of(make_params(64, 131072, 2048)).choice == split_rows);
  CHECK(plan_of(make_params(1, int64_t{1} << 31, 2)).long_rows.parts == LongRowsPlan::kMaxParts);
  CHECK(plan_of(make_params(8192, 65536, 1024, 4)).long_rows.width == 4);
}

CPU_TEST("top-k's plan: the plain kernel takes what the others cannot") {
  CHECK(plan_of(make_params(1000, 128, 8, 1, f64)).choice == plain);
  CHECK(plan_of(make_params(1000, 65536, 14200)).choice == long_rows);
  CHECK(plan_of(make_params(1000, 65536, 14300)).choice == plain);
  CHECK(plan_of(make_params(1000, 23000, 23000)).choice == long_rows);
  CHECK(plan_of(make_params(2, 1'000'000, 500'000)).choice == split_plain);
  CHECK(plan_of(make_params(1, TopKParams::kMaxLength, 2)).choice == split_plain);
}

CPU_TEST("top-k's plan: the plain kernel filters long parts, for a k of up to a sixth of the row") {
  CHECK(plan_of(make_params(1000, 120'000, 20'000)).plain.capacity > 0);
  CHECK(plan_of(make_params(1000, 120'000, 20'001)).plain.capacity == 0);
  CHECK(plan_of(make_params(1000, 65536, 5, 1, f64)).plain.capacity > 0);
  CHECK(plan_of(make_params(1, 65536, 5, 1, f64)).plain.capacity == 0);
  // Lists for all the rows at once would take too much memory.
  const PlainPlan shared = plan_of(make_params(1000, 1'000'000, 100'000)).plain;
  CHECK(shared.parts > 1);
  CHECK(shared.parts * shared.capacity > 120'000);
}

CPU_TEST("top-k's plan: many long rows get half the sample, if their candidates still fit") {
  CHECK(plan_of(make_params(5000, 65536, 1000)).long_rows.max_sample_size == 1024);
  CHECK(plan_of(make_params(5000, 131072, 1000)).long_rows.max_sample_size == 2048);
  CHECK(plan_of(make_params(5000, 65536, 2550)).long_rows.max_sample_size > 2048);
  CHECK(plan_of(make_params(900, 65536, 1000)).long_rows.max_sample_size > 2048);
  CHECK(plan_of(make_params(1, 65536, 1000), {.split = false}).long_rows.max_sample_size == 1024);
}

CPU_TEST("top-k's plan: a test can force each kernel") {
  const TopKParams small = make_params(3, 100, 5, 2);
  CHECK(plan_of(small).choice == short_rows);
  CHECK(plan_of(small, {.split = false}).choice == long_rows);
  CHECK(plan_of(small, {.split = true}).choice == split_rows);
  CHECK(plan_of(small, {.choice = KernelChoice::plain}).choice == plain);
  CHECK(plan_of(small, {.choice = KernelChoice::plain, .split = true}).choice == split_plain);
  CHECK(plan_of(make_params(1, 1'000'000, 5), {.split = false}).choice == long_rows);
  CHECK(plan_of(make_params(1, 1'000'000, 5), {.choice = KernelChoice::plain}).choice == plain);
  CHECK(plan_of(small, {.split = false}).long_rows.threads == 256);
  CHECK(plan_of(make_params(1, 9001, 300), {.split = false}).long_rows.threads == 128);
  CHECK(plan_of(make_params(1, 33001, 500), {.split = false}).long_rows.threads == 256);
  CHECK(plan_of(make_params(1, 33001, 500), {.split = true}).long_rows.threads == 512);
  CHECK(plan_of(small, {.split = false, .force_fallback = true}).long_rows.force_fallback);
  const PlainPlan crowded =
      plan_of(make_params(5, 9001, 300),
              {.choice = KernelChoice::plain, .split = true, .multiprocessors = 2, .chunk_bytes = 1})
          .plain;
  CHECK(crowded.groups == 1);
  CHECK(crowded.parts == 3);
  CHECK(crowded.capacity > 0);
  CHECK(crowded.capacity < 600);
}

CPU_TEST("top-k's plan: any search fits its GPU, and 64 MB of scratch") {
  for_each_seed(3000, [] {
    const auto any_size = [](int max_bits) { return any_between(1, int64_t{1} << any_between(0, max_bits)); };
    const GpuTraits gpu = any_of(std::array{kH100, kA100, kL4});
    const TopKParams params =
        make_params(any_size(16), any_size(24), any_size(16), any_size(4), any_of(kFloats));
    const TopKPlan whole =
        plan_of(params, any_bool() ? KernelOverride{} : KernelOverride{.split = true}, gpu);
    if (whole.choice == split_plain) CHECK(whole.plain.blocks() <= 2 * gpu.multiprocessors);
    CHECK(whole.plain.blocks() * whole.plain.capacity * (element_size(params.dtype) + 4) <= 48'000'000);
    if (whole.choice != long_rows && whole.choice != split_rows) return;

    const LongRowsPlan& plan = whole.long_rows;
    CHECK(plan.shared_bytes() <= gpu.shared_bytes_per_block);
    CHECK((plan.max_sample_size >= 256 && plan.max_sample_size <= plan.capacity));
    CHECK(plan.tiles_offset() % 128 == 0);
    CHECK(plan.scratch_bytes() * 9 / 8 <= 64'000'000);
    CHECK((plan.parts == 1 || plan.row_sets <= kArrivalCounters));
    CHECK((plan.threads == 256 || plan.width == 1 || (plan.threads == 512 && plan.width == 4)));
    // Or a full buffer could never be emptied.
    CHECK((plan.capacity > plan.max_selected || plan.capacity >= params.length));
  });
}

}  // namespace
}  // namespace backreel::testing

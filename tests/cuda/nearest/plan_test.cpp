#include "cuda/nearest/plan.h"

#include "tests/cuda/runtime/gpus.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace detail::gpu;
using namespace detail::gpu::nearest;
using detail::KernelChoice;
using detail::NearestParams;
using enum NearestChoice;

// Its pointers are null, so reading a point or an id would crash.
NearestParams search(int64_t queries, int64_t points, int64_t features, DType dtype = f32) {
  NearestParams params{};
  params.dtype = dtype;
  params.features = features;
  params.batch_x.rows = queries;
  params.batch_y.rows = points;
  return params;
}

NearestChoice choice_for(const NearestParams& params, const GpuTraits& gpu = kH100) {
  return choose_nearest(params, gpu, KernelChoice::automatic);
}

CPU_TEST("nearest plan: small problems are direct, and large ones filtered") {
  CHECK(choice_for(search(0, 5000, 8)) == plain);
  CHECK(choice_for(search(4096, 5, 200)) == plain);
  CHECK(choice_for(search(1024, 512, 8)) == tiled);
  for (const DType dtype : {f32, bf16, f16}) {
    CHECK(choice_for(search(8000, 8000, 3, dtype)) == hopper_filter);
    CHECK(choice_for(search(16, 1'000'000, 768, dtype), kA100) == portable_filter);
  }
}

CPU_TEST("nearest plan: among few points, only many queries get a thread each") {
  CHECK(choice_for(search(1'000'000, 16, 3)) == plain);
  CHECK(takes_thread_per_query(search(1'000'000, 16, 3), kH100.multiprocessors));
  CHECK_FALSE(takes_thread_per_query(search(4096, 5, 200), kH100.multiprocessors));
  CHECK_FALSE(takes_thread_per_query(search(1'000'000, 17, 3), kH100.multiprocessors));
}

CPU_TEST("nearest plan: a card with slow f64 filters searches that an H100 takes directly") {
  GpuTraits slow = kH100;
  slow.f32_to_f64_ratio = 64;
  CHECK(choice_for(search(1024, 512, 64)) == tiled);
  CHECK(choice_for(search(1024, 512, 64), slow) == hopper_filter);
  CHECK(choice_for(search(300, 256, 768)) == plain);
  CHECK(choice_for(search(300, 256, 768), kA100) == plain);
  CHECK(choice_for(search(300, 256, 768), kL4) == portable_filter);
  // Five launches still cost more than these do.
  CHECK(choice_for(search(30, 100, 8), kL4) == plain);
  CHECK(choice_for(search(256, 512, 3), kL4) == tiled);
}

CPU_TEST("nearest plan: batch ids halve the work that is expected") {
  NearestParams params = search(3000, 3000, 8);
  CHECK(choice_for(params) == hopper_filter);
  const int64_t id = 0;
  params.batch_y.ids.data = &id;
  CHECK(choice_for(params) == tiled);
}

CPU_TEST("nearest plan: what the filter cannot or must not take is direct") {
  NearestParams direct = search(8000, 8000, 64);
  direct.direct = true;
  for (const NearestParams& params : {direct, search(8000, 8000, 64, f64), search(1000, int64_t{1} << 31, 1),
                                      search(1000, 1000, 1 << 20)}) {
    CHECK(choice_for(params) == tiled);
    CHECK(choose_nearest(params, kH100, KernelChoice::tuned) == tiled);
  }
}

CPU_TEST("nearest plan: a test can force each kernel on a small case") {
  CHECK(choose_nearest(search(8000, 8000, 64), kH100, KernelChoice::plain) == plain);
  CHECK(choose_nearest(search(1, 1, 1), kH100, KernelChoice::portable) == portable_filter);
  CHECK(choose_nearest(search(1, 1, 1), kH100, KernelChoice::tuned) == hopper_filter);
}

CPU_TEST("nearest plan: the pipeline fits every GPU with any number of features") {
  for (const GpuTraits& gpu : {kH100, kA100, kL4}) {
    for (int i = 0; i < 200 * kMaxQueryTiles; ++i) {
      const int slices = 1 + (i / kMaxQueryTiles);
      const PipelineShape pipeline =
          plan_pipeline(1 + (i % kMaxQueryTiles), slices, gpu.shared_bytes_per_block);
      INFO(slices, " slices on sm_", gpu.compute_capability);
      CHECK(pipeline.shared_bytes() <= gpu.shared_bytes_per_block);
      CHECK((pipeline.stages >= 4 && pipeline.stages <= PipelineShape::kMaxStages));
      CHECK((pipeline.stage_slices >= 1 && pipeline.stage_slices <= slices));
      CHECK((pipeline.resident_slices == 0 || pipeline.resident_slices == slices));
    }
  }
}

CPU_TEST("nearest plan: points are split only as far as fills the GPU") {
  CHECK(plan_filter(132 * int64_t{kMaxBlockQueries}, 100'000, 5, kH100).splits == 1);
  CHECK(plan_filter(33 * int64_t{kMaxBlockQueries}, 100'000, 5, kH100).splits == 4);
  CHECK(plan_filter(16, 10'000'000, 5, kH100).splits == 132);
  CHECK(plan_filter(16, 2 * int64_t{kPackedTileRows}, 5, kH100).splits == 2);
}

CPU_TEST("nearest plan: many points are also split to keep streamed queries in L2") {
  CHECK(plan_filter(132 * int64_t{kMaxBlockQueries}, 100'000, 64, kH100).splits > 2);
  CHECK(plan_filter(132 * int64_t{kMaxBlockQueries}, 256, 64, kH100).splits == 1);
}

CPU_TEST("nearest plan: several neighbours are filtered unless they are a large share of the points") {
  NearestParams params = search(1024, 512, 8);
  params.k = 32;
  CHECK(choice_for(params) == hopper_filter);
  params.exclude_self = true;
  CHECK(choice_for(params) == tiled);
  params.batch_y.rows = 0;
  CHECK(choose_nearest(params, kH100, KernelChoice::tuned) == plain);
}

CPU_TEST("nearest plan: a sample fills its groups, and the slots hold its hits in bounded memory") {
  for (const int64_t queries : {1, 8192, 10'000'000}) {
    for (const int points : {1000, 65536, 100'000'000}) {
      for (const int needed : {1, 16, 1000}) {
        INFO(queries, " x ", points, ", k ", needed);
        FilterPlan plan = plan_filter(queries, points, 9, kH100);
        const SamplePlan sample = plan_sample(queries, points, needed, 9, kH100, plan);
        const int64_t size = sample.size_for(points);
        CHECK((size <= points && size >= std::min(points, sample.groups * SamplePlan::kGroupPoints)));
        CHECK(plan.slots >= std::min<int64_t>(points, int64_t{needed} * points / size));
        CHECK(queries * plan.slots <= (65 << 20) + (queries * ((4 * needed) + 96)));
      }
    }
  }
}

CPU_TEST("nearest plan: every split of every tile that runs at once has a list") {
  for (const int64_t k : {1, 100, 50'000}) {
    for (const int64_t queries : {1, 33, 5000, 100'000}) {
      NearestParams params = search(queries, 1'000'000, 8);
      params.k = k;
      const TileLists plan = TileLists::plan(params, 264, TileLists::kPoints);
      for (const int64_t hard : {int64_t{1}, (queries + 1) / 2, queries}) {
        const int splits = plan.splits_for(hard);
        CHECK((splits == 1 || splits * detail::divide_up(hard, TileLists::kQueries) <= plan.blocks));
        CHECK(splits * std::min<int64_t>(hard, 264 * int64_t{TileLists::kQueries}) <= plan.count);
      }
    }
  }
}

}  // namespace
}  // namespace backreel::testing

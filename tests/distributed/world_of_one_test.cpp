// What needs no MPI, and so is tested in every build.
#include <backreel/distributed.h>

#include <cstdlib>

#include "distributed/buckets.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::Bucket;
using detail::kNever;

CPU_TEST("buckets: follow the ready order, close when full, and leave out what no rank has") {
  const std::vector<int64_t> ready_at{9, 5, kNever, 5, 0, 7};
  const std::vector<size_t> bytes{10, 60, 999, 40, 30, 500};
  CHECK(detail::plan_buckets(ready_at, bytes, 100) == std::vector<Bucket>{{4, 1, 3}, {5}, {0}});
  CHECK(detail::plan_buckets(ready_at, bytes, 90) == std::vector<Bucket>{{4, 1}, {3, 5}, {0}});
  CHECK(detail::plan_buckets(ready_at, bytes, 0) == std::vector<Bucket>{{4}, {1}, {3}, {5}, {0}});
  CHECK(detail::plan_buckets(ready_at, bytes, SIZE_MAX) == std::vector<Bucket>{{4, 1, 3, 5, 0}});
  CHECK(detail::plan_buckets({}, {}, 100).empty());
}

DEVICE_TEST("world of one: changes no bit") {
  const Communicator ranks = Communicator::world();
  CHECK(ranks.rank() == 0);
  CHECK(ranks.size() == 1);
  CHECK(ranks.device() == Device::best());

  const Tensor values = randn({3, 2}, {.dtype = bf16, .device = device});
  Tensor x = values.clone();
  ranks.barrier();
  ranks.broadcast(x);
  ranks.all_reduce(x, ReduceOp::mean);
  expect_same_bits(ranks.all_gather(x), values.unsqueeze(0));

  DataParallel parallel(ranks, {x.set_requires_grad()}, {.share = 3});
  const Tensor y = values.clone().set_requires_grad();
  for (int pass = 0; pass < 2; ++pass) {
    parallel.backward(sum(sin(x) * x));
    sum(sin(y) * y).backward();
    expect_same_bits(x.grad(), y.grad());
  }
}

CPU_TEST("world of one: a build without MPI refuses to be one of several ranks") {
  setenv("OMPI_COMM_WORLD_SIZE", "4", 1);
  EXPECT_ERROR(Communicator::world(), "4 ranks were started, but this program was built without MPI");
  unsetenv("OMPI_COMM_WORLD_SIZE");
}

}  // namespace
}  // namespace backreel::testing

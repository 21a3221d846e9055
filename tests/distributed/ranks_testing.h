#pragma once

#include <backreel/distributed.h>

#include "tests/support/testing.h"

// Every rank runs every test, and the tests hold for any number of ranks.
namespace backreel::testing {

// Each rank has random numbers of its own.
inline void run_on_ranks(Device device, void (*body)(const Communicator&, Device)) {
  const Communicator ranks = Communicator::world();
  manual_seed(ranks.rank());
  body(ranks, device);
  synchronize(device);
}

inline void expect_same_on_all(const Communicator& ranks, const Tensor& tensor,
                               Where where = Where::current()) {
  const Tensor all = ranks.all_gather(tensor.detach());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    expect_same_bits(all.select(0, rank), tensor.detach(), where);
  }
}

// How many reductions this process has asked of MPI or of NCCL.
struct Calls {
  int started = 0;
  // Of MPI's, those that have reached their all-gather.
  int gathering = 0;
};
Calls calls_for(Device device);

}  // namespace backreel::testing

#define BACKREEL_RANKS_BODY(body)                                          \
  static void body([[maybe_unused]] const ::backreel::Communicator& ranks, \
                   [[maybe_unused]] ::backreel::Device device)
#define BACKREEL_RANKS_ON_cpu(name, body) \
  TEST_CASE(name " [cpu]") { ::backreel::testing::run_on_ranks(::backreel::Device::cpu(), body); }
#define BACKREEL_RANKS_ON_cuda(name, body)                                               \
  TEST_CASE(name " [cuda]") {                                                            \
    ::backreel::testing::run_on_ranks(::backreel::Communicator::world().device(), body); \
  }
#define BACKREEL_RANKS_ON_both(name, body) \
  BACKREEL_RANKS_ON_cpu(name, body) BACKREEL_RANKS_ON_cuda(name, body)
#define BACKREEL_RANKS_TEST(where, name, body) \
  BACKREEL_RANKS_BODY(body);                   \
  BACKREEL_RANKS_ON_##where(name, body) BACKREEL_RANKS_BODY(body)

// Each opens a body that has `ranks` and a `device`.
#define RANKS_TEST(name) BACKREEL_RANKS_TEST(both, name, DOCTEST_ANONYMOUS(test_body_))
#define CPU_RANKS_TEST(name) BACKREEL_RANKS_TEST(cpu, name, DOCTEST_ANONYMOUS(test_body_))
#define GPU_RANKS_TEST(name) BACKREEL_RANKS_TEST(cuda, name, DOCTEST_ANONYMOUS(test_body_))

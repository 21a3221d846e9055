#include "core/util/fork.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <thread>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace std::chrono_literals;

bool holds_in_child(const std::function<bool()>& test) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(60);  // The fault is a hang.
    _exit(test() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

CPU_TEST("fork: waits for a lock that another thread holds, and for those that it takes inside") {
  detail::ForkSafeMutex outer;
  detail::ForkSafeMutex inner;
  bool is_finished = false;
  std::latch is_held(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(outer);
    is_held.count_down();
    std::this_thread::sleep_for(20ms);
    const std::scoped_lock nested(inner);
    is_finished = true;
  });
  is_held.wait();
  CHECK(holds_in_child([&] {
    const std::scoped_lock lock(outer);
    return is_finished;
  }));
}

CPU_TEST("fork: waits for a static that another thread is making") {
  std::latch has_begun(1);
  const auto value = [&] {
    return detail::made_once([&] {
      has_begun.count_down();
      std::this_thread::sleep_for(20ms);
      return 7;
    });
  };
  const std::jthread maker(value);
  has_begun.wait();
  CHECK(holds_in_child([&] { return value() == 7; }));
}

CPU_TEST("fork: a thread may fork while it holds a lock itself") {
  detail::ForkSafeMutex mutex;
  const std::scoped_lock lock(mutex);
  CHECK(holds_in_child([] { return sum(ones({1000})).item<int>() == 1000; }));
}

// Slow, because a sanitizer's own allocator can be locked in a child.
CPU_TEST("fork: children train while threads of their parent do [slow]") {
  const Tensor shared = leaf(ones({16}));
  const auto train = [&shared] {
    const Tensor weight = leaf(ones({16, 16}));
    AdamW optimizer({weight});
    sum(matmul(rand({16, 16}) + shared, weight)).backward();
    optimizer.step();
    return max(weight).item<float>() < 1;
  };
  const Profiler profiler;
  std::vector<std::jthread> trainers(2);
  for (std::jthread& trainer : trainers) {
    trainer = std::jthread([&](const std::stop_token& token) {
      while (!token.stop_requested()) train();
    });
  }
  for (int child = 0; child < 400; ++child) REQUIRE(holds_in_child(train));
}

GPU_TEST("fork: a child is refused the GPU, and keeps the CPU") {
  const Tensor x = ones({2}, {.device = device});
  CHECK(holds_in_child([&] {
    return error_from([&] { exp(x); }).find("a forked process cannot use a GPU") != std::string::npos &&
           sum(ones({1000})).item<int>() == 1000;
  }));
  expect_values(x, {1, 1});
}

}  // namespace
}  // namespace backreel::testing

#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <set>
#include <thread>

#include "core/cpu/parallel.h"
#include "core/cpu/scratch.h"
#include "core/cpu/tasks.h"
#include "tests/support/cpu_testing.h"

namespace backreel::testing {
namespace {

using namespace detail::cpu;

CPU_TEST("threads: a call sets the count, and 0 restores it") {
  const CpuSettings settings;
  const int usual = num_threads();
  set_num_threads(5);
  CHECK(num_threads() == 5);
  EXPECT_ERROR(set_num_threads(-1), "count must be from 1 to 4096, or 0 for the default, but is -1");
  EXPECT_ERROR(set_num_threads(4097), "but is 4097");
  CHECK(num_threads() == 5);
  set_num_threads(0);
  CHECK(num_threads() == usual);
}

CPU_TEST("threads: that many take part") {
  with_each_thread_count([] {
    std::mutex mutex;
    std::set<std::thread::id> seen;
    share_tasks(100, available_threads(), [&](Tasks& /*tasks*/) {
      const std::scoped_lock lock(mutex);
      seen.insert(std::this_thread::get_id());
    });
    CHECK(std::ssize(seen) == num_threads());
  });
}

CPU_TEST("threads: each task is handed out once, singly or in a batch") {
  with_each_thread_count([] {
    for (const int64_t count : {0, 1, 2, 6, 7, 8, 5000}) {
      std::vector<std::atomic<int>> visits(count);
      share_tasks(count, available_threads(), [&](Tasks& tasks) {
        while (const auto task = tasks.next()) {
          const int64_t joined = tasks.take_following(*task % 5);
          for (int64_t i = *task; i <= *task + joined; ++i) ++visits.at(i);
        }
      });
      CHECK(std::count(visits.begin(), visits.end(), 1) == count);
    }
  });
}

CPU_TEST("threads: the others steal the tasks of one that is held up") {
  const CpuSettings settings;
  set_num_threads(3);
  constexpr int64_t kCount = 300;
  std::latch others_done(kCount - 1);
  std::atomic<int64_t> done_by_held_thread = 0;
  share_tasks(kCount, available_threads(), [&](Tasks& tasks) {
    bool was_held = false;
    while (const auto task = tasks.next()) {
      was_held = was_held || *task == 0;
      done_by_held_thread += was_held ? 1 : 0;
      *task == 0 ? others_done.wait() : others_done.count_down();
    }
  });
  CHECK(done_by_held_thread == 1);
}

CPU_TEST("threads: an exception in any of them reaches the caller, and the next call works") {
  with_each_thread_count([] {
    for (const int64_t failing : {0, 50, 99}) {
      const auto body = [&](int64_t begin, int64_t /*end*/) {
        if (begin == failing) throw Error("task " + std::to_string(begin));
      };
      EXPECT_ERROR(parallel_for(100, 1, body), "task " + std::to_string(failing));
    }
    const Tensor targets = zeros({4000}, {.dtype = i64});
    targets.select(0, 3999).fill_(64);
    EXPECT_ERROR(cross_entropy(zeros({4000, 64}), targets), "64");
    expect_values(sum(ones({100'000})), {100'000});
  });
}

// Large enough for each op to want threads.
class Workload {
 public:
  bool is_reproduced() const {
    const Tensors results = run();
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].to(f64).to_vector<double>() != expected_[i].to(f64).to_vector<double>()) return false;
    }
    return true;
  }

 private:
  Tensors run() const {
    return {gmm(a_, b_, integers({100, 0, 200}, Device::cpu())), nearest(a_, a_ * 0.9), topk(a_, 5).indices,
            softmax(a_, 1)};
  }

  Tensor a_ = randn({300, 128}), b_ = randn({3, 128, 40});
  Tensors expected_ = run();
};

CPU_TEST("threads: the user's own threads may call at once") {
  const Workload workload;
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) thread = std::jthread([&] { right += workload.is_reproduced() ? 1 : 0; });
  }
  CHECK(right == 4);
}

CPU_TEST("threads: inside the user's parallel region, an op stays on its thread") {
  const Workload workload;
  int right = 0;
  int threads_inside = 0;
#pragma omp parallel for num_threads(3) reduction(+ : right) reduction(max : threads_inside) default(shared)
  for (int i = 0; i < 6; ++i) {
    right += workload.is_reproduced() ? 1 : 0;
    if (omp_in_parallel() != 0) threads_inside = available_threads();
  }
  CHECK(right == 6);
  CHECK(threads_inside == 1);
}

CPU_TEST("threads: a forked process goes on without them") {
  const CpuSettings settings;
  set_num_threads(2);
  const Workload workload;
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(120);  // The fault is a hang.
    _exit(workload.is_reproduced() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}

CPU_TEST("scratch: a thread's scopes share one limit, and give back what they took") {
  for (int round = 0; round < 2; ++round) {
    Scratch outer;
    outer.take<char>(Scratch::kMaxBytes / 2)[0] = 1;
    Scratch inner;
    inner.take<char>(Scratch::kMaxBytes / 2)[(Scratch::kMaxBytes / 2) - 1] = 1;
    EXPECT_ERROR(inner.take<char>(1), "bytes of scratch");
  }
}

}  // namespace
}  // namespace backreel::testing

#include "core/cpu/quota.h"

#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using Files = std::map<std::string, std::string>;

// A quota of a process that is in `groups`, given these files under /sys/fs/cgroup. 0 for none.
template <auto Quota = detail::cpu::processor_quota>
auto quota_with(const std::string& groups, const Files& files) {
  const TemporaryFolder root;
  const auto write = [&](const std::filesystem::path& path, const std::string& text) {
    std::filesystem::create_directories(path.parent_path());
    write_bytes(path, text);
  };
  write(root / "proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write(root / ("sys/fs/cgroup/" + name), text);
  return Quota(root.path()).value_or(0);
}

CPU_TEST("quota: version 2 of control groups, rounded up") {
  CHECK(quota_with("0::/\n", {{"cpu.max", "400000 100000\n"}}) == 4);
  CHECK(quota_with("0::/\n", {{"cpu.max", "150000 100000\n"}}) == 2);
  CHECK(quota_with("0::/\n", {{"cpu.max", "1000 100000\n"}}) == 1);
  CHECK(quota_with("0::/\n", {{"cpu.max", "max 100000\n"}}) == 0);
}

CPU_TEST("quota: version 1 of control groups") {
  const std::string groups = "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/\n";
  const auto with_time = [&](const std::string& time) {
    return quota_with(groups, {{"cpu,cpuacct/job/cpu.cfs_quota_us", time},
                               {"cpu,cpuacct/job/cpu.cfs_period_us", "50000\n"},
                               {"cpuset/other/cpu.max", "1 1\n"}});
  };
  CHECK(with_time("150000\n") == 3);
  CHECK(with_time("-1\n") == 0);
}

CPU_TEST("quota: the tightest limit on the way to the top holds") {
  CHECK(quota_with("0::/a/b\n", {{"a/cpu.max", "2 1"}, {"a/b/cpu.max", "8 1"}}) == 2);
  CHECK(quota_with("0::/a/b\n", {{"a/cpu.max", "max 1"}, {"a/b/cpu.max", "8 1"}, {"c/cpu.max", "1 1"}}) == 8);
  CHECK(quota_with("0::/not/mounted/here\n", {{"cpu.max", "3 1"}}) == 3);
}

CPU_TEST("quota: files that are missing or make no sense set no limit") {
  CHECK(!detail::cpu::processor_quota("/no/such/folder"));
  for (const std::string text : {"", "5", "5 0", "five 1", "nan 1", "1e300 1e-300"}) {
    CHECK(quota_with("0::/\n", {{"cpu.max", text}}) == 0);
  }
  CHECK(quota_with("nonsense", {{"cpu.max", "3 1"}}) == 0);
}

CPU_TEST("quota: memory, in either version") {
  const auto bytes = quota_with<detail::cpu::memory_quota>;
  CHECK(bytes("0::/\n", {{"memory.max", "8589934592\n"}, {"memory.high", "max\n"}}) == size_t{8} << 30U);
  CHECK(bytes("0::/a/b\n", {{"a/memory.high", "4096\n"}, {"a/b/memory.max", "8192\n"}}) == 4096);
  CHECK(bytes("0::/\n", {{"memory.max", "max\n"}}) == 0);
  const std::string groups = "5:memory:/job\n4:cpu:/other\n";
  CHECK(bytes(groups, {{"memory/job/memory.limit_in_bytes", "4096\n"}, {"cpu/other/memory.max", "1"}}) ==
        4096);
  CHECK(bytes(groups, {{"memory/job/memory.limit_in_bytes", "9223372036854771712\n"}}) == 0);
}

CPU_TEST("quota: available memory is the machine's, within what is left of the limit") {
  const TemporaryFolder root;
  std::filesystem::create_directories(root / "proc/self");
  std::filesystem::create_directories(root / "sys/fs/cgroup");
  write_bytes(root / "proc/meminfo", "MemTotal:  64 kB\nMemFree:  1 kB\nMemAvailable:  10 kB\n");
  write_bytes(root / "proc/self/status", "Name:\tprogram\nRssAnon:\t 2 kB\n");
  write_bytes(root / "proc/self/cgroup", "0::/\n");
  for (const auto& [limit, bytes] : {std::pair{"max", 10240U}, {"8192", 6144U}, {"1024", 0U}}) {
    write_bytes(root / "sys/fs/cgroup/memory.max", limit);
    CHECK(detail::cpu::available_memory(root.path()) == bytes);
  }
}

}  // namespace
}  // namespace backreel::testing

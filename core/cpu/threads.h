#pragma once

namespace backreel::detail::cpu {

// How many processes of a job, this one included, share its processors, and how many its cgroup quota.
struct Neighbours {
  int on_processors = 1, in_quota = 1;
};

// Lowers the default number of threads to this process's share.
void share_threads_with(const Neighbours& neighbours);

}  // namespace backreel::detail::cpu

#pragma once

namespace backreel::detail::cpu {

// The processes of one job, this one included, with which this one shares its processors and its quota.
struct Neighbours {
  int on_processors = 1, in_quota = 1;
};

// Lowers the default number of threads to this process's share.
void share_threads_with(const Neighbours& neighbours);

}  // namespace backreel::detail::cpu

#include "core/cpu/parallel.h"

#include "core/cpu/tasks.h"
#include "core/kernels/host_device.h"

namespace backreel::detail::cpu {

void run_chunks(int64_t count, int64_t grain, const void* body, void (*call)(const void*, int64_t, int64_t)) {
  if (count == 0) return;
  if (count <= grain) return call(body, 0, count);

  share_tasks(divide_up(count, grain), available_threads(), [=](Tasks& chunks) {
    while (const auto chunk = chunks.next()) {
      call(body, *chunk * grain, std::min(count, (*chunk + 1) * grain));
    }
  });
}

}  // namespace backreel::detail::cpu

#include "cpu/parallel.h"

#include <exception>

#include "host_device.h"

namespace backreel::detail::cpu {

void run_chunks(int64_t count, int64_t grain, const void* body, void (*call)(const void*, int64_t, int64_t)) {
  if (count == 0) return;
  if (count <= grain) return call(body, 0, count);

  const int64_t chunks = divide_up(count, grain);
  std::exception_ptr failure;
#pragma omp parallel for schedule(guided) default(shared)
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    try {
      call(body, chunk * grain, std::min(count, (chunk + 1) * grain));
    } catch (...) {
#pragma omp critical(backreel_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace backreel::detail::cpu

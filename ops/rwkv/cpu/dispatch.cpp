#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "core/cpu/map.h"
#include "core/cpu/parallel.h"
#include "ops/rwkv/cpu/kernels.h"

namespace backreel::detail {
namespace {

// A state or gradient that only decays sinks into the subnormals, where rounding can hold it for ever. They
// are slow on x86, so for the length of a scope this thread's subnormal results are 0.
struct FlushToZero {
#ifdef __x86_64__
  FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(before); }

  unsigned before = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

void run_heads(const Rwkv7Params& params, const Rwkv7BackwardParams* backward) {
  const Sequences& sequences = params.sequences;
  const bool is_small =
      sequences.count + sequences.tokens <= cpu::grain_for(params.heads * params.width * params.value_width);
  cpu::visit_vector_level([&](auto level) {
    cpu::share_tasks(sequences.count * params.heads, is_small ? 1 : cpu::available_threads(),
                     [&](cpu::Tasks& tasks) {
                       [[maybe_unused]] const FlushToZero flush;
                       run_rwkv7_heads(level, params, backward, tasks);
                     });
  });
}

}  // namespace

void Rwkv7Params::run(Cpu /*cpu*/) const { run_heads(*this, nullptr); }
void Rwkv7BackwardParams::run(Cpu /*cpu*/) const { run_heads(forward, this); }

template void ForEachParams<ZeroUnusedChunkStates>::run(Cpu) const;

}  // namespace backreel::detail

#include "ops/nn/cpu/rope.h"

#include <vector>

#include "core/cpu/parallel.h"

namespace backreel::detail {

void RopeParams::run(Cpu /*cpu*/) const {
  std::vector<double> table(pairs);
  for (int64_t i = 0; i < pairs; ++i) table[i] = dtype == f64 ? frequency<double>(i) : frequency<float>(i);
  cpu::parallel_for(tokens(), cpu::grain_for(heads * width), [&](int64_t begin, int64_t end) {
    cpu::visit_vector_level([&](auto level) { rotate_tokens(level, *this, table.data(), {begin, end}); });
  });
}

}  // namespace backreel::detail

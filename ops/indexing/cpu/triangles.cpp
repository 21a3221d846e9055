#include <algorithm>
#include <cstddef>

#include "core/cpu/parallel.h"
#include "ops/indexing/triangle_params.h"

namespace backreel::detail {

void TriangleParams::run(Cpu /*cpu*/) const {
  const auto size = static_cast<int64_t>(element_size(dtype));
  cpu::parallel_for_each(matrices * rows, columns, [&](int64_t line) {
    const auto* from = static_cast<const std::byte*>(in) + (line * columns * size);
    auto* to = static_cast<std::byte*>(out) + (line * columns * size);
    const Range kept = kept_columns(line % rows);
    std::fill_n(to, columns * size, std::byte{0});
    std::copy_n(from + (kept.begin * size), kept.size() * size, to + (kept.begin * size));
  });
}

}  // namespace backreel::detail

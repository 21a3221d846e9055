#include <cstring>

#include "core/cpu/parallel.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/range.h"
#include "ops/indexing/gather_params.h"

// A task copies a range of whole slices with memcpy, or a range of elements where the slices are short.
namespace backreel::detail {
namespace {

// Counters stand in for the divisions of GatherMap::table_slice(), which would cost more than the elements.
template <class Bits>
void gather_elements(const GatherParams params, Range elements) {
  const GatherMap& map = params.map;
  const int64_t inner = map.inner;
  int64_t column = elements.begin % inner;
  int64_t position = elements.begin / inner % map.length;
  int64_t slab = elements.begin / inner / map.length;
  for (int64_t i = elements.begin; i < elements.end; ++i) {
    const int64_t row = (slab * map.indices.limit) + map.indices[map.per_element ? i : position];
    static_cast<Bits*>(params.gathered)[i] = static_cast<const Bits*>(params.table)[(row * inner) + column];
    if (++column < inner) continue;
    column = 0;
    if (++position < map.length) continue;
    position = 0;
    ++slab;
  }
}

}  // namespace

void GatherParams::run(Cpu /*cpu*/) const {
  constexpr int64_t kMinMemcpySlice = 8;
  const int64_t slice_size = map.slice_size();
  if (slice_size < kMinMemcpySlice) {
    return visit_bits(dtype, [&]<class Bits>() {
      cpu::parallel_for(map.slices() * slice_size, cpu::grain_for(8),
                        [&](int64_t begin, int64_t end) { gather_elements<Bits>(*this, {begin, end}); });
    });
  }
  const int64_t slice_bytes = slice_size * static_cast<int64_t>(element_size(dtype));
  cpu::parallel_for_each(map.slices(), slice_size, [&](int64_t slice) {
    std::memcpy(static_cast<char*>(gathered) + (slice * slice_bytes),
                static_cast<const char*>(table) + (map.table_slice(slice) * slice_bytes), slice_bytes);
  });
}

}  // namespace backreel::detail

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/cpu/map.h"
#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/common/cpu/rows.h"
#include "ops/moe/routing_params.h"

namespace backreel::detail {
namespace {

constexpr int64_t kBlock = 1024;

// A task takes a range of tokens, and sums each one's rows in blocks of kBlock columns.
template <class T>
void unpermute_block(const UnpermuteTokensParams& params, int64_t token, int64_t first_column) {
  const Slots& slots = params.slots;
  const int64_t count = std::min(kBlock, params.width - first_column);
  std::array<Wide<T>, kBlock> sums;
  std::fill_n(sums.begin(), count, 0);
  const auto add = [&](const void* matrix, int64_t row, Wide<T> weight) {
    const T* terms = static_cast<const T*>(matrix) + (row * params.width) + first_column;
    for (int64_t i = 0; i < count; ++i) sums[i] += weight * widen(terms[i]);
  };
  for (int64_t slot = token * slots.choices; slot < (token + 1) * slots.choices; ++slot) {
    if (slots.row_of[slot] >= 0) add(params.rows, slots.row_of[slot], slots.weight<T>(slot));
  }
  if (params.addend != nullptr) add(params.addend, token, 1);
  T* out = static_cast<T*>(params.out) + (token * params.width) + first_column;
  for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(sums[i]);
}

}  // namespace

// A counting sort.
void RoutingParams::run(Cpu /*cpu*/) const {
  std::vector<int64_t> starts(experts.key_limit() + 1);
  for (int64_t slot = 0; slot < count; ++slot) ++starts[experts[slot] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t key = 0; key < experts.key_limit(); ++key) set_size(key, {starts[key], starts[key + 1]});
  for (int64_t slot = 0; slot < count; ++slot) place(slot, experts[slot], starts[experts[slot]]++);
}

void UnpermuteTokensParams::run(Cpu /*cpu*/) const {
  visit_float(dtype, [this]<class T>() {
    cpu::parallel_for(tokens, cpu::grain_for(width * slots.choices), [this](int64_t begin, int64_t end) {
      cpu::vectorised<cpu::kIsF32<T>>([params = *this, begin, end] {
        for (int64_t token = begin; token < end; ++token) {
          for (int64_t first = 0; first < params.width; first += kBlock) {
            unpermute_block<T>(params, token, first);
          }
        }
      });
    });
  });
}

template void RowParams<PermuteTokens>::run(Cpu) const;

template void ForEachParams<ZeroEmptySlots>::run(Cpu) const;

}  // namespace backreel::detail

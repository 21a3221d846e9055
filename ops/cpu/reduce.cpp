#include <algorithm>
#include <array>
#include <vector>

#include "cpu/parallel.h"
#include "index_view.h"
#include "reduce_kernel.h"

namespace backreel::detail {
namespace {

// A task reduces one stretch of the axis for a strip of adjacent outputs.
constexpr int64_t kStretch = 4096;
constexpr int64_t kStrip = 64;

template <class Reducer>
void reduce(const Reducer& reducer, int64_t outer, int64_t length, int64_t inner) {
  using State = Reducer::State;
  const int64_t stretches = std::max<int64_t>(divide_up(length, kStretch), 1);
  const int64_t strips = divide_up(inner, kStrip);
  const int64_t outputs = outer * inner;
  std::vector<State> partials(stretches > 1 ? outputs * stretches : 0);

  const auto run_task = [&](int64_t task) {
    const int64_t stretch = task % stretches;
    const int64_t first_column = task / stretches % strips * kStrip;
    const int64_t slab = task / stretches / strips;
    const int64_t columns = std::min(kStrip, inner - first_column);
    const Range positions{stretch * kStretch, std::min(length, (stretch + 1) * kStretch)};

    std::array<State, kStrip> states;  // NOLINT(*-member-init): only `columns` of them are used.
    std::fill_n(states.begin(), columns, Reducer::identity());
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      const int64_t offset = (((slab * length) + position) * inner) + first_column;
      for (int64_t i = 0; i < columns; ++i) {
        states[i] = reducer.merge(states[i], reducer.load(offset + i, position));
      }
    }
    for (int64_t i = 0; i < columns; ++i) {
      const int64_t output = (slab * inner) + first_column + i;
      if (stretches > 1) {
        partials[(output * stretches) + stretch] = states[i];
      } else {
        reducer.store(output, states[i]);
      }
    }
  };
  const int64_t task_elements = std::min(length, kStretch) * std::min(inner, kStrip);
  cpu::parallel_for_each(outer * strips * stretches, task_elements, run_task);

  if (stretches == 1) return;
  cpu::parallel_for_each(outputs, stretches, [&](int64_t output) {
    State state = Reducer::identity();
    for (int64_t i = 0; i < stretches; ++i) state = reducer.merge(state, partials[(output * stretches) + i]);
    reducer.store(output, state);
  });
}

}  // namespace

template <class Family>
void ReduceKernel<Family>::run(Cpu /*cpu*/) const {
  family.visit([this](const auto& reducer) { reduce(reducer, outer, length, inner); });
}

template void ReduceKernel<Sum>::run(Cpu) const;
template void ReduceKernel<ArgExtreme>::run(Cpu) const;

}  // namespace backreel::detail

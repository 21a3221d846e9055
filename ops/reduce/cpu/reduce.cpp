#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/common/cpu/lanes.h"
#include "ops/common/range.h"
#include "ops/common/reduce_params.h"

namespace backreel::detail {
namespace {

// A task reduces one stretch of the axis for a strip of adjacent outputs.
constexpr int64_t kStrip = 512;
constexpr int64_t kMinStretch = 64;
constexpr int64_t kMaxPartials = 1 << 18;

// These two reduce `count` adjacent elements, the first of which is at `position` along the axis.
template <class T>
auto reduce_run(const Sum::Reducer<T>& reducer, int64_t offset, int64_t /*position*/, int64_t count) {
  using State = Sum::Reducer<T>::State;
  return cpu::fold_in_lanes(
      count, State{0}, [&](int64_t i) { return reducer.load(offset + i, 0); },
      [](State a, State b) { return a + b; });
}

// Finding the value and then its place are two loops that vectorise.
template <class T>
auto reduce_run(const ArgExtreme::Reducer<T>& reducer, int64_t offset, int64_t position, int64_t count) {
  using W = Wide<T>;
  constexpr int64_t kBlock = 4096;
  auto best = reducer.identity();
  for (int64_t first = 0; first < count; first += kBlock) {
    const auto length = static_cast<int32_t>(std::min(kBlock, count - first));
    const T* elements = static_cast<const T*>(reducer.in) + offset + first;
    const auto value = [elements](int64_t i) { return widen(elements[i]); };
    const auto larger = [](W a, W b) { return b > a || is_nan(b) ? b : a; };
    const auto smaller = [](W a, W b) { return b < a || is_nan(b) ? b : a; };
    const W extreme = reducer.largest ? cpu::fold_in_lanes(length, value(0), value, larger)
                                      : cpu::fold_in_lanes(length, value(0), value, smaller);
    int32_t place = length;
    for (int32_t i = 0; i < length; ++i) {
      const int32_t match = value(i) == extreme || is_nan(value(i)) ? i : length;
      place = match < place ? match : place;
    }
    best = reducer.merge(best, {extreme, position + first + place});
  }
  return best;
}

// These two reduce adjacent columns over some positions. `offset` is of the first element.
template <class T, class State>
void reduce_columns(const Sum::Reducer<T>& reducer, int64_t offset, int64_t stride, Range positions,
                    std::span<State> sums) {
  for (int64_t position = positions.begin; position < positions.end; ++position, offset += stride) {
    for (int64_t i = 0; i < std::ssize(sums); ++i) sums[i] += reducer.load(offset + i, position);
  }
}

template <class T, class State>
void reduce_columns(const ArgExtreme::Reducer<T>& reducer, int64_t offset, int64_t stride, Range positions,
                    std::span<State> bests) {
  const T* elements = static_cast<const T*>(reducer.in) + offset;
  const int64_t columns = std::ssize(bests);
  std::array<Wide<T>, kStrip> values;
  std::array<int64_t, kStrip> places;
  for (int64_t i = 0; i < columns; ++i) values[i] = widen(elements[i]);
  std::fill_n(places.begin(), columns, positions.begin);
  for (int64_t position = positions.begin + 1; position < positions.end; ++position) {
    elements += stride;
    for (int64_t i = 0; i < columns; ++i) {
      const Wide<T> value = widen(elements[i]);
      const Wide<T> best = values[i];
      const int64_t place = places[i];
      const bool loses = (reducer.largest ? value <= best : value >= best) || is_nan(best);
      values[i] = loses ? best : value;
      places[i] = loses ? place : position;
    }
  }
  for (int64_t i = 0; i < columns; ++i) bests[i] = {values[i], places[i]};
}

template <class Reducer>
struct Reduction {
  using State = Reducer::State;

  Reducer reducer;
  int64_t length, inner;
  int64_t stretch_length, stretches, strips;
  State* partials;  // [outputs, stretches], if there are several stretches.

  void run_task(int64_t task) const {
    const bool is_whole_slab = stretches == 1 && strips == 1;  // Spares short rows the divisions.
    const int64_t stretch = is_whole_slab ? 0 : task % stretches;
    const int64_t first_column = is_whole_slab ? 0 : task / stretches % strips * kStrip;
    const int64_t slab = is_whole_slab ? task : task / stretches / strips;
    const int64_t columns = std::min(kStrip, inner - first_column);
    const Range positions{stretch * stretch_length, std::min(length, (stretch + 1) * stretch_length)};
    const int64_t offset = (((slab * length) + positions.begin) * inner) + first_column;

    std::array<State, kStrip> states;
    if (inner == 1) {
      states[0] = reduce_run(reducer, offset, positions.begin, positions.size());
    } else {
      std::fill_n(states.begin(), columns, Reducer::identity());
      if (length > 0) reduce_columns(reducer, offset, inner, positions, std::span(states.data(), columns));
    }
    finish((slab * inner) + first_column, stretch, states.data(), columns);
  }

  [[gnu::noinline]] void finish(int64_t first_output, int64_t stretch, const State* states,
                                int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      if (stretches > 1) {
        partials[((first_output + i) * stretches) + stretch] = states[i];
      } else {
        reducer.store(first_output + i, states[i]);
      }
    }
  }
};

template <class Reducer>
constexpr bool kReadsF32 =
    std::is_same_v<Reducer, Sum::Reducer<float>> || std::is_same_v<Reducer, ArgExtreme::Reducer<float>>;

template <class Reducer>
void reduce(const Reducer& reducer, int64_t outer, int64_t length, int64_t inner) {
  using State = Reducer::State;
  const int64_t outputs = outer * inner;
  if (outputs == 0) return;
  const int64_t strip = std::min(inner, kStrip);
  const int64_t most_stretches = std::max<int64_t>(kMaxPartials / outputs, 1);
  const int64_t stretch_length =
      std::max({kMinStretch, cpu::grain_for(strip), divide_up(length, most_stretches)});
  const int64_t stretches = std::max<int64_t>(divide_up(length, stretch_length), 1);
  const int64_t strips = divide_up(inner, kStrip);
  std::vector<State> partials(stretches > 1 ? outputs * stretches : 0);

  const Reduction<Reducer> reduction{reducer,   length, inner,          stretch_length,
                                     stretches, strips, partials.data()};
  const int64_t grain = cpu::grain_for((std::min(length, stretch_length) * strip) + cpu::kReductionLanes);
  cpu::parallel_for(outer * strips * stretches, grain, [&](int64_t begin, int64_t end) {
    cpu::vectorised<kReadsF32<Reducer>>([reduction, begin, end] {
      for (int64_t task = begin; task < end; ++task) reduction.run_task(task);
    });
  });

  if (stretches == 1) return;
  cpu::parallel_for_each(outputs, stretches, [&](int64_t output) {
    State state = Reducer::identity();
    for (int64_t i = 0; i < stretches; ++i) state = reducer.merge(state, partials[(output * stretches) + i]);
    reducer.store(output, state);
  });
}

}  // namespace

template <class Family>
void ReduceParams<Family>::run(Cpu /*cpu*/) const {
  family.visit([this](const auto& reducer) { reduce(reducer, outer, length, inner); });
}

template void ReduceParams<Sum>::run(Cpu) const;
template void ReduceParams<ArgExtreme>::run(Cpu) const;

}  // namespace backreel::detail

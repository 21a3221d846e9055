#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/common/cpu/lanes.h"
#include "ops/common/range.h"
#include "ops/common/reduce_params.h"
#include "ops/reduce/norm_params.h"

// A task reduces one split of the axis, for a strip of adjacent outputs. A second pass merges the splits.
namespace backreel::detail {
namespace {

constexpr int64_t kStrip = 512;
constexpr int64_t kMinSplit = 64;
constexpr int64_t kMaxPartials = 1 << 18;

// These two reduce `count` adjacent elements, the first of which is at `position` along the axis.
template <class Reducer>
auto reduce_row(const Reducer& reducer, int64_t offset, int64_t /*position*/, int64_t count) {
  using State = Reducer::State;
  return cpu::fold_in_lanes(
      count, State{}, [&](int64_t i) { return reducer.load(offset + i, 0); },
      [](State a, State b) { return a + b; });
}

// Finding the value and then its index are two loops that vectorise.
template <class T>
auto reduce_row(const ArgExtreme::Reducer<T>& reducer, int64_t offset, int64_t position, int64_t count) {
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
    int32_t index = length;
    for (int32_t i = 0; i < length; ++i) {
      const int32_t match = value(i) == extreme || is_nan(value(i)) ? i : length;
      index = match < index ? match : index;
    }
    best = reducer.merge(best, {extreme, position + first + index});
  }
  return best;
}

// These two reduce adjacent columns over some positions. `offset` is of the first element.
template <class Reducer, class State>
void reduce_columns(const Reducer& reducer, int64_t offset, int64_t stride, Range positions,
                    std::span<State> sums) {
  for (int64_t position = positions.begin; position < positions.end; ++position, offset += stride) {
    for (int64_t i = 0; i < std::ssize(sums); ++i) sums[i] = sums[i] + reducer.load(offset + i, position);
  }
}

template <class T, class State>
void reduce_columns(const ArgExtreme::Reducer<T>& reducer, int64_t offset, int64_t stride, Range positions,
                    std::span<State> bests) {
  const T* elements = static_cast<const T*>(reducer.in) + offset;
  const int64_t columns = std::ssize(bests);
  std::array<Wide<T>, kStrip> values;
  std::array<int64_t, kStrip> indices;
  for (int64_t i = 0; i < columns; ++i) values[i] = widen(elements[i]);
  std::fill_n(indices.begin(), columns, positions.begin);
  for (int64_t position = positions.begin + 1; position < positions.end; ++position) {
    elements += stride;
    for (int64_t i = 0; i < columns; ++i) {
      const Wide<T> value = widen(elements[i]);
      const Wide<T> best = values[i];
      const int64_t index = indices[i];
      const bool loses = (reducer.largest ? value <= best : value >= best) || is_nan(best);
      values[i] = loses ? best : value;
      indices[i] = loses ? index : position;
    }
  }
  for (int64_t i = 0; i < columns; ++i) bests[i] = {values[i], indices[i]};
}

template <class Reducer>
struct Reduction {
  using State = Reducer::State;

  Reducer reducer;
  int64_t length, inner;
  int64_t split_length, splits, strips;
  State* partials;  // [outputs, splits], if there are several splits.

  void run_task(int64_t task) const {
    const bool is_whole_slab = splits == 1 && strips == 1;  // Spares short rows the divisions.
    const int64_t split = is_whole_slab ? 0 : task % splits;
    const int64_t first_column = is_whole_slab ? 0 : task / splits % strips * kStrip;
    const int64_t slab = is_whole_slab ? task : task / splits / strips;
    const int64_t columns = std::min(kStrip, inner - first_column);
    const Range positions{split * split_length, std::min(length, (split + 1) * split_length)};
    const int64_t offset = (((slab * length) + positions.begin) * inner) + first_column;

    std::array<State, kStrip> states;
    if (inner == 1) {
      states[0] = reduce_row(reducer, offset, positions.begin, positions.size());
    } else {
      std::fill_n(states.begin(), columns, Reducer::identity());
      if (length > 0) reduce_columns(reducer, offset, inner, positions, std::span(states.data(), columns));
    }
    store((slab * inner) + first_column, split, states.data(), columns);
  }

  [[gnu::noinline]] void store(int64_t first_output, int64_t split, const State* states,
                               int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      if (splits > 1) {
        partials[((first_output + i) * splits) + split] = states[i];
      } else {
        reducer.store(first_output + i, states[i]);
      }
    }
  }
};

template <class Reducer>
constexpr bool kReadsF32 =
    std::is_same_v<Reducer, Sum::Reducer<float>> || std::is_same_v<Reducer, ArgExtreme::Reducer<float>> ||
    std::is_same_v<Reducer, Norm::Reducer<float>>;

}  // namespace

template <class Functor>
void ReduceParams<Functor>::run(Cpu /*cpu*/) const {
  functor.visit([&]<class Reducer>(const Reducer& reducer) {
    using State = Reducer::State;
    const int64_t outputs = outer * inner;
    if (outputs == 0) return;
    const int64_t strip = std::min(inner, kStrip);
    const int64_t max_splits = std::max<int64_t>(kMaxPartials / outputs, 1);
    const int64_t split_length = std::max({kMinSplit, cpu::grain_for(strip), divide_up(length, max_splits)});
    const int64_t splits = std::max<int64_t>(divide_up(length, split_length), 1);
    const int64_t strips = divide_up(inner, kStrip);
    std::vector<State> partials(splits > 1 ? outputs * splits : 0);

    const Reduction<Reducer> reduction{reducer, length, inner, split_length, splits, strips, partials.data()};
    const int64_t grain = cpu::grain_for((std::min(length, split_length) * strip) + cpu::kReductionLanes);
    cpu::parallel_for(outer * strips * splits, grain, [&](int64_t begin, int64_t end) {
      cpu::vectorised<kReadsF32<Reducer>>([reduction, begin, end] {
        for (int64_t task = begin; task < end; ++task) reduction.run_task(task);
      });
    });

    if (splits == 1) return;
    cpu::parallel_for_each(outputs, splits, [&](int64_t output) {
      State state = Reducer::identity();
      for (int64_t i = 0; i < splits; ++i) state = reducer.merge(state, partials[(output * splits) + i]);
      reducer.store(output, state);
    });
  });
}

template void ReduceParams<Sum>::run(Cpu) const;
template void ReduceParams<ArgExtreme>::run(Cpu) const;
template void ReduceParams<Norm>::run(Cpu) const;

}  // namespace backreel::detail

#include <atomic>
#include <utility>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "ops/optim/optimizer_params.h"

// In both passes a task takes a range of chunks of the TensorList.
namespace backreel::detail {
namespace {

template <class T, class Grad, int Averages, class Rule>
void update_range(const Update<Rule>& update, GradientScale scale, Range range) {
  using W = Wide<T>;
  T* parameter = static_cast<T*>(update.parameter);
  const auto* grad = static_cast<const Grad*>(update.grad);
  BACKREEL_INDEPENDENT_ITERATIONS
  for (int64_t i = range.begin; i < range.end; ++i) {
    W weight = widen(parameter[i]);
    if constexpr (NarrowFloat<T>) weight = unless_stale(update.master[i], parameter[i]);
    std::array<W, 2> averages{};
    for (int n = 0; n < Averages; ++n) averages[n] = static_cast<W*>(update.averages[n])[i];
    weight = update.rule(weight, scale(widen(grad[i])), averages[0], averages[1]);
    for (int n = 0; n < Averages; ++n) static_cast<W*>(update.averages[n])[i] = averages[n];
    if constexpr (NarrowFloat<T>) update.master[i] = weight;
    parameter[i] = convert<T>(weight);
  }
}

template <class T, class Grad, class Rule>
bool accepts_range(const Update<Rule>& update, GradientScale scale, Range range) {
  const auto* parameter = static_cast<const T*>(update.parameter);
  const auto* grad = static_cast<const Grad*>(update.grad);
  const auto* averages = static_cast<const Wide<T>*>(update.averages[0]);
  int refused = 0;
  for (int64_t i = range.begin; i < range.end; ++i) {
    const Wide<T> average = averages != nullptr ? averages[i] : 0;
    refused |= update.rule.template accepts<T>(widen(parameter[i]), scale(widen(grad[i])), average) ? 0 : 1;
  }
  return refused == 0;
}

}  // namespace

template <class Rule>
void CheckUpdatesParams<Rule>::run(Cpu /*cpu*/) const {
  for (int64_t entry = 0; entry < this->count; ++entry) begin_step(entry);
  if (accepts_all()) return;
  cpu::parallel_for_each(this->chunks, kListChunk / 4, [this](int64_t chunk) {
    const Update<Rule>& update = this->entry_of(chunk);
    const Range range = this->elements_of(update, chunk);
    bool accepts = false;
    update.visit([&]<class T, class Grad>() {
      cpu::vectorised<cpu::kIsF32<T>>([update, scale = verdict->scale, range, &accepts] {
        accepts = accepts_range<T, Grad>(update, scale, range);
      });
    });
    if (accepts) return;
    const std::atomic_ref first(verdict->first_bad_grad);
    BadGradIndex seen = first;
    while (std::cmp_less(update.position, seen) && !first.compare_exchange_weak(seen, update.position)) {
    }
  });
}

template <class Rule>
void UpdateParams<Rule>::run(Cpu /*cpu*/) const {
  cpu::parallel_for_each(this->chunks, kListChunk, [this](int64_t chunk) {
    const Update<Rule>& update = this->entry_of(chunk);
    const Range range = this->elements_of(update, chunk);
    if (chunk == update.first_chunk) ++*update.steps;
    update.visit([&]<class T, class Grad>() {
      cpu::vectorised<cpu::kIsF32<T>>([update, scale = verdict->scale, range] {
        if constexpr (std::is_same_v<Rule, AdamWRule>) {
          update_range<T, Grad, 2>(update, scale, range);
        } else {
          update.averages[0] != nullptr ? update_range<T, Grad, 1>(update, scale, range)
                                        : update_range<T, Grad, 0>(update, scale, range);
        }
      });
    });
  });
}

template void CheckUpdatesParams<SgdRule>::run(Cpu) const;
template void CheckUpdatesParams<AdamWRule>::run(Cpu) const;
template void UpdateParams<SgdRule>::run(Cpu) const;
template void UpdateParams<AdamWRule>::run(Cpu) const;

}  // namespace backreel::detail

#include <vector>

#include "core/cpu/parallel.h"
#include "core/cpu/vectorised.h"
#include "core/kernels/visit_dtype.h"
#include "ops/common/cpu/lanes.h"
#include "ops/moe/router_params.h"

// A task takes a range of tokens.
namespace backreel::detail {
namespace {

template <class W>
struct SingleThread {
  W* cache;  // [kRouterCacheSlots, choices].

  W max(int64_t count, const auto& f) const {
    return cpu::fold_in_lanes(count, kMaskedLogit<W>, f, [](W a, W b) { return a < b ? b : a; });
  }
  W sum(int64_t count, const auto& f) const { return static_cast<W>(cpu::sum_in_lanes<double>(count, f)); }

  void for_each(int64_t count, const auto& f) const {
    BACKREEL_INDEPENDENT_ITERATIONS
    for (int64_t i = 0; i < count; ++i) f(i);
  }

  template <class T>
  void store(T* row, int64_t count, const auto& f) const {
    for_each(count, [&](int64_t i) { row[i] = convert<T>(f(i)); });
  }

  template <int Slot>
  auto cached(int64_t choices, const auto& f) const {
    W* values = cache + (Slot * choices);
    store(values, choices, f);
    return [values](int64_t i) { return values[i]; };
  }
};

template <class T>
void on_token(const RouteParams& params, const SingleThread<Wide<T>>& group, int64_t token) {
  params.write_weights<T>(
      group, token, params.softmax<Wide<T>>(group, params.expert_count, params.logit_by_expert<T>(token)));
}

template <class T>
void on_token(const RouteGradientParams& params, const SingleThread<Wide<T>>& group, int64_t token) {
  params.on_token<T>(group, token);
}

void run_in_tasks(const auto& params) {
  visit_float(params.dtype, [&]<class T>() {
    cpu::parallel_for(
        params.tokens, cpu::grain_for((2 * params.expert_count) + 64), [&](int64_t begin, int64_t end) {
          std::vector<Wide<T>> cache(kRouterCacheSlots * params.choices);
          cpu::vectorised<cpu::kIsF32<T>>([params, group = SingleThread<Wide<T>>{cache.data()}, begin, end] {
            for (int64_t token = begin; token < end; ++token) on_token<T>(params, group, token);
          });
        });
  });
}

}  // namespace

void RouteParams::run(Cpu /*cpu*/) const { run_in_tasks(*this); }
void RouteGradientParams::run(Cpu /*cpu*/) const { run_in_tasks(*this); }

}  // namespace backreel::detail

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"
#include "topk_kernel.h"
#include "visit_dtype.h"

namespace backreel::detail {
namespace {

template <class T>
struct Candidate {
  RankKey<T> key;
  int64_t position;
};

// Streams the row, and cuts the candidates back to the best k whenever they have doubled. The worst of
// those is then a threshold that few later scores pass.
template <class T>
void select_row(const TopKKernel& kernel, TopKKernel::Row row, std::vector<Candidate<T>>& best) {
  const Range window = kernel.window(row);
  const int64_t k = std::min(kernel.k, window.size());
  const T* scores = static_cast<const T*>(kernel.scores) + kernel.first_score(row);
  const auto is_better = [](const Candidate<T>& a, const Candidate<T>& b) {
    return a.key != b.key ? a.key > b.key : a.position < b.position;
  };

  bool has_threshold = false;
  RankKey<T> threshold = 0;
  const auto keep_best = [&] {
    std::nth_element(best.begin(), best.begin() + (k - 1), best.end(), is_better);
    best.resize(k);
    has_threshold = true;
    threshold = best.back().key;
  };
  best.clear();
  for (int64_t position = window.begin; position < window.end; ++position) {
    const RankKey<T> key = rank_key(scores[position * kernel.inner], kernel.largest);
    if (has_threshold && key <= threshold) continue;
    best.push_back({key, position});
    if (std::ssize(best) == 2 * k) keep_best();
  }
  if (std::ssize(best) > k) keep_best();

  kernel.best_first ? std::ranges::sort(best, is_better)
                    : std::ranges::sort(best, {}, &Candidate<T>::position);
  const TopKKernel::Answers answers = kernel.answers(row);
  for (int64_t slot = 0; slot < kernel.k; ++slot) answers.set(slot, slot < k ? best[slot].position : -1);
}

}  // namespace

void TopKKernel::run(Cpu /*cpu*/) const {
  visit_float(dtype, [this]<class T>() {
    cpu::parallel_for(rows(), cpu::grain_for(4 * length), [this](int64_t begin, int64_t end) {
      std::vector<Candidate<T>> best;
      for (int64_t i = begin; i < end; ++i) select_row<T>(*this, row(i), best);
    });
  });
}

}  // namespace backreel::detail

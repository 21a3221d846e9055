#include "bench/ops/step_batches.h"

#include <backreel/creation.h>
#include <backreel/indexing.h>

#include "bench/harness/draws.h"

namespace bench {
namespace {

// pytorch_model.py makes its text with the same numbers.
constexpr std::int64_t kBatches = 64;
constexpr std::int64_t kLetters = 64;
constexpr std::int64_t kWords = 1024;
constexpr std::int64_t kWordLength = 4;

br::Tensor draw_by_zipf(std::int64_t choices, std::int64_t count) {
  return br::tensor(draw_weighted(zipf_weights(choices), count), {.dtype = br::i32});
}

// Skewed letters load the experts unevenly, as a real text does. Words give the model something to learn,
// without which its best answer would be the same for every token, and so would its choice of experts.
br::Tensor draw_text(std::int64_t length) {
  const br::Tensor spellings = draw_by_zipf(kLetters, kWords * kWordLength).reshape({kWords, kWordLength});
  const br::Tensor words = draw_by_zipf(kWords, (length / kWordLength) + 1);
  return br::index_select(spellings, 0, words).reshape({-1}).slice(0, 0, length);
}

}  // namespace

std::vector<Batch> draw_batches(std::int64_t batch, std::int64_t length, br::Device device) {
  const br::Tensor text = draw_text(kBatches * batch * (length + 1)).reshape({kBatches, batch, length + 1});
  std::vector<Batch> batches;
  for (std::int64_t i = 0; i < kBatches; ++i) {
    const br::Tensor windows = text.select(0, i);
    batches.push_back({.inputs = windows.slice(1, 0, length).contiguous().to(device),
                       .targets = windows.slice(1, 1, length + 1).contiguous().to(device)});
  }
  return batches;
}

}  // namespace bench

#pragma once

#include <vector>

#include "core/kernels/random.h"
#include "core/util/override.h"

namespace backreel::detail {

// For running a function again with the same random numbers, where no other thread draws meanwhile.
GeneratorState generator_state();
void set_generator_state(GeneratorState state);

// Advances the generator, and returns the state of the first draw.
GeneratorState take_draws(uint64_t count);

// While one lives, it logs the draws of its thread. Where logs nest, only the innermost does.
class DrawLog {
 public:
  // Given draws to repeat, it hands those out in order, and its thread neither advances nor seeds the
  // generator. Draws past their end are arbitrary, so compare the counts afterwards.
  [[nodiscard]] explicit DrawLog(const std::vector<Draw>* to_repeat);

  bool repeats() const { return to_repeat_ != nullptr; }
  const std::vector<Draw>& draws() const { return draws_; }
  Draw next();

 private:
  Override<DrawLog*> as_innermost_;
  const std::vector<Draw>* to_repeat_;
  std::vector<Draw> draws_;
};

}  // namespace backreel::detail

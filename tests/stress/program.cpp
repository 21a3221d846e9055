#include "tests/stress/program.h"

#include <backreel/indexing.h>
#include <backreel/random.h>

#include "tests/stress/program_builder.h"
#include "tests/support/inputs.h"

namespace backreel::testing {

Tensor Program::run(const Tensors& given_leaves, bool stores_in_f32) const {
  Tensors values(value_count);
  for (size_t i = 0; i < given_leaves.size(); ++i) values[leaf_numbers[i]] = given_leaves[i];
  std::vector<bool> is_rounded(value_count);
  for (const Step& step : steps) {
    step(values);
    for (size_t i = 0; stores_in_f32 && i < value_count; ++i) {
      if (is_rounded[i] || !values[i].defined() || values[i].dtype() != f64) continue;
      values[i] = values[i].to(f32).to(f64);
      is_rounded[i] = true;
    }
  }
  Tensors results;
  for (const size_t number : result_numbers) {
    const Tensor& result = values[number];
    const bool transposes = result.dim() > 1 && number % 2 == 1;
    results.push_back((transposes ? result.transpose(0, -1) : result).reshape({result.numel()}));
  }
  return cat(results, 0);
}

Program random_program(uint64_t seed, ProgramSize size) {
  manual_seed(seed);
  ProgramBuilder builder(seed, size);
  const int64_t draws = any_between(5, 15);
  for (int64_t i = 0; i < draws; ++i) builder.draw_step();
  return builder.finish();
}

std::vector<std::string> names_of_step_kinds() {
  std::vector<std::string> names;
  for (const StepKind& kind : step_kinds()) names.push_back(kind.name);
  return names;
}

}  // namespace backreel::testing

#include "cuda/rwkv/choice.h"

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using detail::KernelChoice;
using detail::Rwkv7Params;
using detail::gpu::Rwkv7Choice;
using enum Rwkv7Choice;

struct Case {
  int64_t sequences = 8, tokens = 4096, heads = 16, width = 64, value_width = 64;
  DType dtype = bf16;
  int compute_capability = 90;
  KernelChoice forced = KernelChoice::automatic;
};

// Its pointers are null, so reading a boundary would crash.
Rwkv7Choice choice_for(const Case& given) {
  Rwkv7Params params{};
  params.dtype = given.dtype;
  params.sequences.count = given.sequences;
  params.sequences.tokens = given.tokens;
  params.heads = given.heads;
  params.width = given.width;
  params.value_width = given.value_width;
  return detail::gpu::choose_rwkv7(params, given.compute_capability, given.forced);
}

CPU_TEST("rwkv7 choice: Hopper takes long sequences of 16 bits in chunks, and short ones in steps") {
  CHECK(choice_for({}) == hopper);
  CHECK(choice_for({.dtype = f16}) == hopper);
  CHECK(choice_for({.dtype = f32}) == recurrent);
  CHECK(choice_for({.dtype = f64}) == plain);
  for (const int other : {80, 89, 100, 120}) CHECK(choice_for({.compute_capability = other}) == recurrent);
  CHECK(choice_for({.sequences = 256, .tokens = 256}) == recurrent);
  CHECK(choice_for({.sequences = 3, .tokens = 24}) == recurrent);
  CHECK(choice_for({.sequences = 3, .tokens = 25}) == hopper);
}

CPU_TEST("rwkv7 choice: each kernel gets only the widths and sizes that it has") {
  const std::map<int64_t, Rwkv7Choice> widths{{8, hopper},     {56, hopper},    {4, recurrent},
                                              {60, recurrent}, {72, recurrent}, {128, recurrent},
                                              {1, plain},      {62, plain},     {132, plain}};
  for (const auto& [width, expected] : widths) {
    CHECK(choice_for({.width = width}) == expected);
    CHECK(choice_for({.value_width = width}) == expected);
  }
  CHECK(choice_for({.tokens = 1 << 30}) == hopper);
  CHECK(choice_for({.tokens = (1 << 30) + 1}) == recurrent);
  CHECK(choice_for({.tokens = 1 << 30, .heads = 128}) == recurrent);
  CHECK(choice_for({.sequences = 1 << 24, .tokens = 1 << 28, .heads = 128}) == recurrent);
}

CPU_TEST("rwkv7 choice: a forced kernel runs wherever it can") {
  CHECK(choice_for({.forced = KernelChoice::plain}) == plain);
  CHECK(choice_for({.forced = KernelChoice::portable}) == recurrent);
  CHECK(choice_for({.dtype = f64, .forced = KernelChoice::portable}) == plain);
  CHECK(choice_for({.tokens = 1, .forced = KernelChoice::tuned}) == hopper);
  CHECK(choice_for({.tokens = 0, .forced = KernelChoice::tuned}) == recurrent);
  CHECK(choice_for({.dtype = f32, .forced = KernelChoice::tuned}) == recurrent);
}

}  // namespace
}  // namespace backreel::testing

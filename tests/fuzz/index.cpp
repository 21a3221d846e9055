#include <backreel/creation.h>

#include "tests/fuzz/fuzzing.h"

using namespace backreel;
using namespace backreel::testing;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  if (!std::filesystem::exists(scratch() / "model.safetensors.index.json")) {
    save_safetensors(scratch() / "model.safetensors.index.json",
                     {{"a", ones({2})}, {"b", ones({2})}, {"c", ones({9})}}, {.max_shard_bytes = 16});
  }
  try_safetensors(file_of("input.json", bytes, count));
  return 0;
}

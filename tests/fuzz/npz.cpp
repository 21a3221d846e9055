#include "tests/fuzz/fuzzing.h"

using namespace backreel::testing;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  succeeds([&] { backreel::load_npz(file_of("input", bytes, count)); });
  return 0;
}

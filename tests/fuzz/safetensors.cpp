#include "tests/fuzz/fuzzing.h"

using namespace backreel::testing;

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  try_safetensors(file_of("input", bytes, count));
  // Most changes to a header break its length. So also take the input as a header and data, apart at a '|'.
  const std::string text(reinterpret_cast<const char*>(bytes), count);
  if (const size_t cut = text.find('|'); cut != std::string::npos) {
    write_bytes(scratch() / "input", safetensors_bytes(text.substr(0, cut), text.substr(cut + 1)));
    try_safetensors(scratch() / "input");
  }
  return 0;
}

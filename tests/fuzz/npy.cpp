#include "tests/fuzz/fuzzing.h"

using namespace backreel;
using namespace backreel::testing;

namespace {

void try_npy(const std::string& path, const NpyOptions& options) {
  Tensor loaded;
  if (!succeeds([&] { loaded = load_npy(path); })) return;
  save_npy(scratch() / "copy", loaded, options);
  require_same(load_npy(scratch() / "copy"), loaded);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  const NpyOptions options{static_cast<int>(count % 3) + 1, count % 2 == 0, count % 5 < 2};
  try_npy(file_of("input", bytes, count), options);
  // Most changes to a header break its length. So also take the input's dictionary and the rest apart.
  const std::string text(reinterpret_cast<const char*>(bytes), count);
  const size_t start = text.find('{');
  if (const size_t end = text.find('\n', start); end != std::string::npos) {
    write_bytes(scratch() / "input", npy_bytes(text.substr(start, end - start), text.substr(end + 1)));
    try_npy(scratch() / "input", options);
  }
  return 0;
}

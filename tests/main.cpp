#define DOCTEST_CONFIG_IMPLEMENT
#include <backreel/device.h>

#include <doctest/doctest.h>

#include <iostream>

// LeakSanitizer calls this. Clang's OpenMP does not free all that it kept for a thread which has ended.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so"; }

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  if (backreel::cuda_device_count() == 0) {
    std::cout << "There is no GPU, so the [cuda] tests are skipped.\n";
    context.addFilter("test-case-exclude", "*[cuda]*");
  }
  return context.run();
}

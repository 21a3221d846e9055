#define DOCTEST_CONFIG_IMPLEMENT
#include <backreel/device.h>

#include <doctest/doctest.h>

#include <iostream>

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  if (backreel::cuda_device_count() == 0) {
    std::cout << "There is no GPU, so the [cuda] tests are skipped.\n";
    context.addFilter("test-case-exclude", "*[cuda]*");
  }
  return context.run();
}

// Runs each page's snippets as a program of their own would: in an empty folder, and with the first seed.
#include <backreel/backreel.h>

#include <exception>
#include <filesystem>
#include <iostream>

#include "tests/manual/pages.h"
#include "tests/support/test_files.h"

namespace {

namespace br = backreel;

bool passes(const Page& page) {
  br::manual_seed(0);
  br::set_num_threads(0);
  try {
    const int status = page.run();
    br::synchronize(br::Device::best());  // A bad index is this page's fault, not the next one's.
    if (status == 0) return true;
    std::cerr << page.name << " failed: a snippet returned " << status << '\n';
  } catch (const std::exception& error) {
    std::cerr << page.name << " failed: " << error.what() << '\n';
  }
  return false;
}

}  // namespace

int main() {
  const std::filesystem::path start = std::filesystem::current_path();
  const std::vector<Page> pages = manual_pages();
  bool passed = !pages.empty();
  for (const Page& page : pages) {
    std::cout << "== " << page.name << '\n';
    const br::testing::TemporaryFolder folder;
    std::filesystem::current_path(folder.path());
    if (!passes(page)) passed = false;
    std::filesystem::current_path(start);
  }
  return passed ? 0 : 1;
}

// Checks the ranges that nvtx_tool.cpp sees. With no tool attached, checks that spans stay on their fast
// path.
#include <backreel/backreel.h>

#include <dlfcn.h>

#include <cstdlib>
#include <iostream>

#include "core/profiler/span.h"

namespace backreel {
namespace {

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::logic_error(complaint);
}

void expect_ranges(std::string& log, const std::string& expected, const std::function<void()>& work) {
  log.clear();
  try {
    work();
  } catch (const Error&) {
    log += " throws";
  }
  require(log == expected, "the ranges are " + log + ", not " + expected);
}

void check_ranges(std::string& log) {
  expect_ranges(log, "zeros{}ones{}", [] { zeros({2}), ones({2}); });
  expect_ranges(log, "zeros{} throws", [] { zeros({-1}); });
  expect_ranges(log, "outer{ones{}}", [] {
    const detail::Span span(std::string_view("outer, and no NUL").substr(0, 5));
    ones({2});
  });
  for (const int64_t size : {1, -1}) {
    const Tensor x = ones({1}, {.requires_grad = true});
    const Tensor seed = ones({1});
    const Tensor y = record("mine", {x}, ones({1}), [size](const Tensor&) { return Tensors{ones({size})}; });
    const std::string ending = size < 0 ? " throws" : "";
    expect_ranges(log, "backward{mine backward{ones{}}}" + ending, [&] { y.backward(seed); });
  }
}

void check_all() {
  zeros({1});  // The first span reads the environment.
  require(detail::running_profilers == 0, "a profiler is running, which would time each kernel");
  const char* tool = std::getenv("NVTX_INJECTION64_PATH");
  if (tool == nullptr) return require(detail::span_listeners == 0, "spans take their slow path");

  std::string& log = *reinterpret_cast<std::string* (*)()>(dlsym(dlopen(tool, RTLD_LAZY), "nvtx_log"))();
  require(log == "zeros{}", "the first span gave " + log);
  check_ranges(log);
  Profiler profiler;
  check_ranges(log);
  require(!profiler.stop().ops().empty(), "a profiler saw nothing beside the tool");
  check_ranges(log);
}

}  // namespace
}  // namespace backreel

int main() {
  try {
    backreel::check_all();
  } catch (const std::exception& error) {
    std::cerr << "FAILED: " << error.what() << '\n';
    return 1;
  }
}

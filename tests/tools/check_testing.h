#pragma once

#include "tests/support/test_files.h"
#include "tests/support/testing.h"
#include "tools/check/program.h"

namespace backreel::testing::checking {

using Arguments = std::vector<std::string>;

inline constexpr int kPasses = 0;
inline constexpr int kFails = 1;
inline constexpr int kRefuses = 2;

inline void expect_run(const Arguments& arguments, int status, const std::string& says = "",
                       Where where = Where::current()) {
  std::ostringstream out;
  const int actual = checker::run(arguments, out, out);
  expect_contains("status " + printed(actual) + "\n" + out.str(), "status " + printed(status) + "\n", where);
  expect_contains(out.str(), says, where);
}

// A command on a file of these tensors, of which `changes` replace some or, where undefined, remove them.
struct Command {
  Arguments arguments;
  TensorMap tensors;

  Command with(const TensorMap& changes, const Arguments& flags = {}) const {
    Command changed = *this;
    changed.arguments.insert(changed.arguments.end(), flags.begin(), flags.end());
    for (const auto& [name, tensor] : changes) changed.tensors[name] = tensor;
    std::erase_if(changed.tensors, [](const auto& entry) { return !entry.second.defined(); });
    return changed;
  }

  void expect(int status, const std::string& says = "", Where where = Where::current()) const {
    const TemporaryFile file;
    save_safetensors(file.path(), tensors);
    expect_run(with({}, {file.path()}).arguments, status, says, where);
  }
};

// A copy with its last element a tenth larger, and moved by `shift`.
inline Tensor with_wrong_last(const Tensor& values, double shift = 0) {
  Tensor copy = values.detach().clone();
  Tensor last = copy.reshape({-1}).select(0, -1);
  last.copy_(last * 1.1 + shift);
  return copy;
}

inline Command gmm_results(Device device, DType dtype, double scale = 1, bool trans_b = false) {
  const Tensor a = leaf(normal({70, 200}, device, dtype) * scale);
  const Tensor b = leaf(normal(trans_b ? Shape{3, 24, 200} : Shape{3, 200, 24}, device, dtype));
  const Tensor sizes = tensor({69, 1, 0});
  const Tensor dy = normal({70, 24}, device, dtype) * scale;
  const Tensor y = gmm(a, b, sizes, {.trans_b = trans_b});
  y.backward(dy);
  return {
      {"gmm"},
      {{"a", a}, {"b", b}, {"batch_sizes", sizes}, {"dy", dy}, {"y", y}, {"da", a.grad()}, {"db", b.grad()}}};
}

// `backreel-check compare` on one tensor.
inline void expect_comparison(const Tensor& actual, const Tensor& expected, int status,
                              Where where = Where::current()) {
  const TemporaryFile file;
  save_safetensors(file.path(), {{"x", actual}});
  Command{{"compare", file.path()}, {{"x", expected}}}.expect(status, "", where);
}

}  // namespace backreel::testing::checking

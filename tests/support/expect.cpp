#include "tests/support/expect.h"

#include <backreel/backreel.h>

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/common/kernel_override.h"

namespace backreel::testing {
namespace {

void expect(bool holds, const std::string& complaint, Where where) {
  INFO("checked at ", std::string(where.file_name()), ":", where.line());
  CHECK_MESSAGE(holds, complaint);
}

void expect_no_error(const std::function<void()>& assertion, Where where) {
  std::string complaint;
  try {
    assertion();
  } catch (const Error& error) {
    complaint = error.what();
  }
  expect(complaint.empty(), complaint, where);
}

// The distance from 1 to the next value.
double epsilon_of(DType dtype) {
  switch (dtype) {
    case bf16: return 0x1p-7;
    case f16: return 0x1p-10;
    case f32: return 0x1p-23;
    default: return 0x1p-52;
  }
}

double finite_root_mean_square(const Tensor& values) {
  double squares = 0;
  for (const double value : values.to_vector<double>()) squares += std::isfinite(value) ? value * value : 0;
  return values.numel() == 0 ? 0 : std::sqrt(squares / static_cast<double>(values.numel()));
}

// Where the right value is beyond a dtype's range, an op must overflow, which assert_close would refuse.
Tensor rounded_like(const Tensor& actual, const Tensor& expected) {
  const bool are_floats = is_floating_point(actual.dtype()) && is_floating_point(expected.dtype());
  return are_floats ? expected.detach().to(actual.dtype()) : expected;
}

// Random shapes may be empty, and then there is nothing to pass.
void expect_no_mismatch(const CheckReport& report, const std::string& check, Where where) {
  const auto agrees = [](const CheckReport::Row& row) { return row.mismatches == 0; };
  expect(!report.rows().empty() && std::ranges::all_of(report.rows(), agrees),
         check + ":\n" + printed(report), where);
}

}  // namespace

void expect_values(const Tensor& actual, const std::vector<double>& expected, Where where) {
  expect_no_error([&] { assert_equal(tensor(actual.to_vector<double>()), tensor(expected), true); }, where);
}

void expect_exact(const Tensor& actual, const Tensor& expected, Where where) {
  expect_no_error(
      [&] {
        assert_close(actual, rounded_like(actual, expected), {.rtol = 0, .atol = 0, .equal_nan = true});
      },
      where);
}

void expect_same_bits(const Tensor& actual, const Tensor& expected, Where where) {
  expect_no_error([&] { assert_equal(actual, expected, true); }, where);
  const Tensor a = actual.detach().to(Device::cpu()).contiguous();
  const Tensor b = expected.detach().to(Device::cpu()).contiguous();
  if (a.numel() == 0 || a.numel() != b.numel() || a.dtype() != b.dtype()) return;
  expect(std::memcmp(a.raw_data(), b.raw_data(), a.numel() * element_size(a.dtype())) == 0, "the bits differ",
         where);
}

void expect_same_tensors(const std::map<std::string, Tensor>& actual,
                         const std::map<std::string, Tensor>& expected, Where where) {
  expect(actual.size() == expected.size(), "the numbers of tensors differ", where);
  for (const auto& [name, tensor] : expected) {
    expect(actual.contains(name), "there is no tensor " + name, where);
    if (actual.contains(name)) expect_same_bits(actual.at(name), tensor, where);
  }
}

void expect_rounded(const Tensor& actual, const Tensor& expected, Where where) {
  expect_no_error(
      [&] {
        // The floor of 1 covers a lone sum of unit-scale terms that happens to cancel.
        const double scale = std::max(finite_root_mean_square(expected), 1.0);
        const double arithmetic = 256 * epsilon_of(actual.dtype() == f64 ? f64 : f32) * scale;
        assert_close(actual, rounded_like(actual, expected),
                     {.rtol = epsilon_of(actual.dtype()), .atol = arithmetic, .equal_nan = true});
      },
      where);
}

void expect_right_gradients(const Function& function, const Tensors& inputs, Where where) {
  expect_no_mismatch(gradcheck(function, inputs), "gradcheck", where);
  expect_like_cpu(function, inputs, where);
}

void expect_like_cpu(const Function& function, const Tensors& inputs, Where where) {
  expect_no_mismatch(compare_with_cpu(function, inputs), "compare_with_cpu", where);
}

void expect_like_unfused(const Function& fused, const Function& unfused, const Tensors& inputs, Where where) {
  Tensors narrow;
  Tensors wide;
  for (const Tensor& input : inputs) {
    narrow.push_back(input.detach().set_requires_grad());
    wide.push_back(input.detach().to(f64).set_requires_grad());
  }
  const Tensor actual = fused(narrow);
  const Tensor expected = unfused(wide);
  expect_rounded(actual, expected, where);
  const Tensor dy = randn(actual.shape(), {.dtype = actual.dtype(), .device = actual.device()});
  actual.backward(dy);
  expected.backward(dy.to(f64));
  const auto gradient = [](const Tensor& leaf) {
    return leaf.grad().defined() ? leaf.grad() : zeros_like(leaf);
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    INFO("the gradient of input ", i);
    expect_rounded(gradient(narrow[i]), gradient(wide[i]), where);
  }
}

void expect_contains(std::string_view text, std::string_view part, Where where) {
  expect(text.find(part) != std::string_view::npos,
         "expected \"" + std::string(part) + "\" in \"" + std::string(text) + "\"", where);
}

std::string error_from(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

void with_each_kernel(Device device, const std::function<void()>& body) {
  device.is_cpu() ? body() : with_each_kernel_choice(body);
}

void with_each_kernel_choice(const std::function<void()>& body) {
  using detail::KernelChoice;
  constexpr std::array<std::pair<KernelChoice, std::string_view>, 3> kChoices{
      {{KernelChoice::plain, "plain"}, {KernelChoice::portable, "portable"}, {KernelChoice::tuned, "tuned"}}};
  for (const auto& choice_and_name : kChoices) {
    INFO(choice_and_name.second, " kernels");
    const KernelChoice choice = choice_and_name.first;
    const detail::Override forced(detail::kernel_override.choice, choice);
    body();
  }
}

Tensor with_plain_kernels(const std::function<Tensor()>& body) {
  const detail::Override forced(detail::kernel_override.choice, detail::KernelChoice::plain);
  return body();
}

}  // namespace backreel::testing

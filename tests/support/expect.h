#pragma once

#include <backreel/tensor.h>

#include <functional>
#include <map>
#include <source_location>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

// Assertions on tensors and errors. A failure is reported at the caller's line.
namespace backreel::testing {

using Where = std::source_location;

// Exactly these values, in row-major order. NaN equals NaN.
void expect_values(const Tensor& actual, const std::vector<double>& expected, Where where = Where::current());

// Equal shapes and values, once `expected` is rounded to the dtype of `actual`.
void expect_exact(const Tensor& actual, const Tensor& expected, Where where = Where::current());

// Equal dtypes, shapes and bits.
void expect_same_bits(const Tensor& actual, const Tensor& expected, Where where = Where::current());

// Equal names, each with the same bits.
void expect_same_tensors(const std::map<std::string, Tensor>& actual,
                         const std::map<std::string, Tensor>& expected, Where where = Where::current());

// Within one rounding to the dtype of `actual`, after arithmetic in f32 (f64 for f64) at the data's scale.
void expect_rounded(const Tensor& actual, const Tensor& expected, Where where = Where::current());

// Runs gradcheck and compare_with_cpu.
void expect_right_gradients(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                            Where where = Where::current());

// The same, for inputs too many for finite differences.
void expect_like_cpu(const std::function<Tensor(const Tensors&)>& function, const Tensors& inputs,
                     Where where = Where::current());

// The result and every gradient are within a rounding of what `unfused` gives in f64. All inputs are floats.
void expect_like_unfused(const Function& fused, const Function& unfused, const Tensors& inputs,
                         Where where = Where::current());

void expect_contains(std::string_view text, std::string_view part, Where where = Where::current());

// The message of the backreel::Error that the call throws, or a remark that it threw none.
std::string error_from(const std::function<void()>& call);

// Calls the body once for each kernel that an op can choose on the device.
void with_each_kernel(Device device, const std::function<void()>& body);

// The same, for an op that has a choice on the CPU too.
void with_each_kernel_choice(const std::function<void()>& body);

// Calls the body with the plain kernels.
Tensor with_plain_kernels(const std::function<Tensor()>& body);

template <class T>
std::string printed(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

}  // namespace backreel::testing

// The call itself must throw a backreel::Error whose message holds `text`.
#define EXPECT_ERROR(call, text)                                                                          \
  ::backreel::testing::expect_contains(::backreel::testing::error_from([&] { static_cast<void>(call); }), \
                                       text)

// For a bad value in an index tensor, which a GPU reports at the next blocking call.
#define EXPECT_FAULT(call, text) \
  EXPECT_ERROR((static_cast<void>(call), ::backreel::synchronize(device)), text)

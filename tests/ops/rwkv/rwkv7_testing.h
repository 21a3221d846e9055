#pragma once

#include "tests/support/testing.h"

// What the tests of rwkv7 share.
namespace backreel::testing::rwkv {

struct Sizes {
  int64_t batch = 1, length, heads = 2, width = 64, value_width = width;
  std::vector<int64_t> boundaries = {};  // If the sequences are packed.
};

// The tuned width of a GPU. The CPU's kernel has none, and the reference is quicker at a small one.
inline int64_t usual_width(Device device) { return device.is_cpu() ? 16 : 64; }

// "Results" are the gradients of a case's seven inputs, and then y and the returned state.
enum Index : std::uint8_t { kR, kW, kK, kV, kA, kB, kState, kY, kStateOut };
inline constexpr std::array<std::string_view, 9> kResultNames{"dr", "dw",     "dk", "dv",   "da",
                                                              "db", "dstate", "y",  "state"};

struct Case {
  Tensors in;             // Up to kState, which may be undefined.
  Tensor dy, dstate_out;  // One of them may be undefined.
  Tensor cu_seqlens = {};
  double scale = 1;
  std::vector<int64_t> cuts = {};  // Tokens before which one call hands its state to the next.

  Case without_states() const;
};

// As in RWKV-7: -0.6 < w < 0, a = -kappa and b = kappa * rate. The rest is normal, and both states are given.
Case normal_case(const Sizes& sizes, Device device, DType dtype);

// The op on `in`, with the case's options.
Rwkv7 call(const Case& c, const Tensors& in);
// Runs backward from the outputs, and gathers the results. An untracked input's gradient is undefined.
Tensors results_of(const Case& c, const Tensors& in, const Rwkv7& out);
Tensors results_of(const Case& c);
Tensors reference_results_of(const Case& c);

void with_each_rwkv7_kernel(Device device, const std::function<void()>& body);

void expect_same_results(const Tensors& actual, const Tensors& expected, Where where = Where::current());

// By the norms of the errors, over each result and over each head of each sequence. Each result that has a
// tensor in `units` is measured in those.
void expect_accurate(const Case& c, const Tensors& actual, const Tensors& expected,
                     const Tensors& units = {});

// Forward and backward, by every kernel, and forward again with nothing tracked.
void expect_like_reference(const Case& c, const Tensors& units = {});

// For a bf16 case on a GPU that is too large for that: every row against the plain kernel, and the last head
// and a seeded one against the reference.
void expect_large_case_right(const Case& c);

}  // namespace backreel::testing::rwkv

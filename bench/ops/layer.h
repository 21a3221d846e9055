#pragma once

#include "bench/harness/benchmark.h"

// What the benchmarks of a model's layers share.
namespace bench {

// Forward has other work and floors than forward and backward, so it is a case of its own.
inline constexpr const char* kForward = "forward";
inline Switch forward_switch() { return {kForward, "Time forward alone, with nothing tracked"}; }

// Each workload twice, with that switch and without, unless it has a switch already.
std::vector<Workload> forward_and_both(const std::vector<Workload>& workloads);

// The i32 [batch, queries] ends of causal windows, where the last query sees all the keys.
br::Tensor causal_window_ends(std::int64_t batch, std::int64_t queries, std::int64_t keys, br::Device device);

struct Layer {
  br::Function function;
  br::Tensors inputs;  // Untracked.
  br::Tensor dy;       // Undefined for forward alone.

  // The result, and with `dy` the gradient of each input.
  br::Tensors operator()() const;

  // Runs it once, for its peak memory. That includes the inputs, `dy` and the gradients.
  Call as_pass(const std::string& name) const;
  Call as_pass() const { return as_pass(dy.defined() ? "both" : "forward"); }
};

// The error's root mean square must be within a few roundings of `expected`'s, to the dtype of `actual`.
// `slack` multiplies that limit.
void require_near(const std::string& what, const br::Tensor& actual, const br::Tensor& expected,
                  double slack = 1);

}  // namespace bench

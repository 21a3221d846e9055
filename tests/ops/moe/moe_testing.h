#pragma once

#include "tests/support/testing.h"

// What the tests of moe share.
namespace backreel::testing {

inline constexpr std::array kExpertActivations{ExpertActivation::swiglu, ExpertActivation::geglu,
                                               ExpertActivation::squared_relu};

// Positions among a layer's inputs. Its results are their gradients, and then y.
enum MoeTensor : size_t { kX, kWeights, kGateUp, kDown, kResidual, kY };

struct MoeSpec {
  int64_t experts = 4, width = 16, hidden = 8;
  DType dtype = bf16;
  ExpertActivation activation = ExpertActivation::swiglu;
  bool has_residual = true;
};

// The arguments of one call, and the gradient of its result.
struct MoeCase {
  Tensors inputs;
  Tensor experts, dy;
  ExpertActivation activation;

  // Random values that give every result a size near 1.
  MoeCase(const Tensor& chosen, const MoeSpec& spec, Device device);

  Tensor operator()(const Tensors& in) const {
    return moe(in[kX], experts, in[kWeights], in[kGateUp], in[kDown],
               {.activation = activation, .residual = in.size() > kResidual ? in[kResidual] : Tensor{}});
  }
  // With that function of each input and of dy.
  MoeCase changed(const std::function<Tensor(const Tensor&)>& change) const;
  // With the same matrix stored as its transpose.
  MoeCase transposed(MoeTensor matrix) const;
  Tensors leaves() const;

  // Undefined where `leaves` has no tracked tensor.
  Tensors results(const Tensors& leaves) const;
  Tensors results() const { return results(leaves()); }
  Tensors reference_results() const;
};

// [tokens, choices], from -1 up.
inline Tensor any_experts(int64_t tokens, int64_t choices, int64_t experts) {
  return randint(-1, experts, {tokens, choices});
}

// [tokens, choices], where expert e fills sizes[e] slots at random places. Some more slots are -1.
Tensor experts_with_sizes(const std::vector<int64_t>& sizes, int64_t choices);

// Each defined result is within the error that rounding every intermediate to `dtype` explains.
void expect_near_results(const Tensors& actual, const Tensors& expected, DType dtype,
                         Where where = Where::current());

void expect_same_results(const Tensors& actual, const Tensors& expected, Where where = Where::current());

// The result and every gradient, from each kernel.
void expect_moe_like_reference(const MoeCase& layer, Where where = Where::current());

// For each dtype, on a case that the fused kernels take in 16 bits, and with each kernel.
void for_each_small_moe(Device device, const std::function<void(const MoeCase&)>& body);

}  // namespace backreel::testing

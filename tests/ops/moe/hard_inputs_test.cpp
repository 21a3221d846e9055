#include <cmath>

#include "tests/ops/moe/moe_testing.h"

namespace backreel::testing {
namespace {

MoeCase copy_of(const MoeCase& layer) {
  MoeCase copy = layer.changed([](const Tensor& values) { return values.clone(); });
  copy.experts = layer.experts.clone();
  return copy;
}

Tensor without_row(const Tensor& values, int64_t row) {
  return cat({values.slice(0, 0, row), values.slice(0, row + 1)}, 0);
}

bool is_finite(const Tensor& values) { return std::isfinite(sum(values.to(f64)).item<double>()); }

DEVICE_TEST("moe: every token on one expert, several times over") {
  for (const DType dtype : kFloats) {
    for (const int64_t expert : {0, 3}) {
      expect_moe_like_reference(MoeCase(tensor({expert}).expand({150, 2}), {.dtype = dtype}, device));
    }
  }
}

DEVICE_TEST("moe: hundreds of experts for 3 tokens") {
  for (const DType dtype : {bf16, f32}) {
    for (const int64_t count : {512, 513}) {
      const Tensor experts = tensor<int64_t>({count - 1, 0, 255, 256, -1, count - 1}, {3, 2});
      expect_moe_like_reference(MoeCase(experts, {.experts = count, .width = 8, .dtype = dtype}, device));
    }
  }
}

DEVICE_TEST("moe: any size but the number of experts may be 0") {
  for (const DType dtype : {bf16, f32}) {
    for (const bool has_residual : {false, true}) {
      // Tokens, choices, experts, width and hidden width.
      for (const Shape& sizes : {Shape{0, 2, 4, 8, 8}, Shape{3, 0, 4, 8, 8}, Shape{3, 2, 4, 0, 8},
                                 Shape{3, 2, 4, 8, 0}, Shape{0, 0, 1, 0, 0}}) {
        const MoeSpec spec{.experts = sizes[2],
                           .width = sizes[3],
                           .hidden = sizes[4],
                           .dtype = dtype,
                           .has_residual = has_residual};
        expect_moe_like_reference(MoeCase(any_experts(sizes[0], sizes[1], sizes[2]), spec, device));
      }
    }
  }
}

DEVICE_TEST("moe: a weight of exactly 0 still gets its gradient") {
  for (const DType dtype : kFloats) {
    MoeCase layer(randint(0, 4, {20, 2}), {.dtype = dtype}, device);
    layer.inputs[kWeights].select(1, 0).fill_(0);
    expect_moe_like_reference(layer);
    layer.inputs[kWeights].fill_(0);
    expect_moe_like_reference(layer);
  }
}

DEVICE_TEST("moe: large gates saturate, and give no NaN") {
  for (const DType dtype : kFloats) {
    for (const ExpertActivation activation : {ExpertActivation::swiglu, ExpertActivation::geglu}) {
      MoeCase layer(any_experts(20, 2, 4), {.dtype = dtype, .activation = activation}, device);
      // Feature 0 moves each gate by 1024 one way or the other, which overflows exp even in f64.
      layer.inputs[kX].select(1, 0).fill_(1);
      layer.inputs[kGateUp].slice(1, 0, 4).select(2, 0).fill_(1024);
      layer.inputs[kGateUp].slice(1, 4, 8).select(2, 0).fill_(-1024);
      layer.inputs[kDown] = layer.inputs[kDown] / 16;
      layer.dy = layer.dy / 16;
      expect_moe_like_reference(layer);
    }
  }
}

DEVICE_TEST("moe: an expert of -1 adds nothing, even with NaN as its weight, its token or its gradient") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    MoeCase clean = copy_of(given);
    for (const int64_t token : {0, 5, -1}) clean.experts.select(0, token).fill_(-1);
    const Tensor is_unused = clean.experts < 0;
    const Tensor is_dropped = (amax(clean.experts, 1, true) < 0).expand(clean.dy.shape());
    Tensors expected = clean.results();
    expect_near_results(expected, clean.reference_results(), clean.dy.dtype());
    expect_exact(where(is_unused, 0, expected[kWeights]), expected[kWeights]);
    expect_exact(where(is_dropped, 0, expected[kX]), expected[kX]);
    expect_exact(where(is_dropped, clean.inputs[kResidual], expected[kY]), expected[kY]);

    MoeCase spoilt = clean;
    spoilt.inputs[kWeights] = where(is_unused, kNan, clean.inputs[kWeights]);
    spoilt.inputs[kX] = where(is_dropped, kNan, clean.inputs[kX]);
    spoilt.dy = expected[kResidual] = where(is_dropped, kNan, clean.dy);
    const Tensors actual = spoilt.results();
    for (size_t i = kX; i <= kY; ++i) expect_exact(actual[i], expected[i]);
  });
}

DEVICE_TEST("moe: with every expert -1, the result is the residual and the other gradients are 0") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    MoeCase layer = copy_of(given);
    layer.experts.fill_(-1);
    for (size_t i = kX; i <= kDown; ++i) layer.inputs[i].fill_(kNan);
    const Tensors results = layer.results();
    for (size_t i = kX; i <= kDown; ++i) expect_exact(results[i], zeros_like(layer.inputs[i]));
    expect_exact(results[kY], layer.inputs[kResidual]);
    layer.inputs.pop_back();
    expect_exact(layer(layer.inputs), zeros_like(layer.dy));
  });
}

DEVICE_TEST("moe: Inf or NaN in a token, its weight or its gradient reaches only it and its experts") {
  for_each_small_moe(device, [&](const MoeCase& given) {
    // Token 0 is where a kernel may send the loads of rows that it masks.
    for (const int64_t token : {0, -1}) {
      const MoeCase clean = copy_of(given);
      clean.experts.select(0, token).fill_(1);
      const Tensors expected = clean.results();
      const int64_t row = token < 0 ? clean.dy.size(0) - 1 : token;
      for (const MoeTensor place : {kX, kWeights, kY}) {
        INFO("token ", row, " of input ", static_cast<size_t>(place));
        MoeCase layer = copy_of(clean);
        (place == kY ? layer.dy : layer.inputs[place]).select(0, row).fill_(token == 0 ? kInf : kNan);
        const Tensors actual = layer.results();
        for (const MoeTensor result : {kX, kWeights, kY}) {
          expect_exact(without_row(actual[result], row), without_row(expected[result], row));
        }
        for (const MoeTensor matrix : {kGateUp, kDown}) {
          expect_exact(without_row(actual[matrix], 1), without_row(expected[matrix], 1));
          CHECK_FALSE(is_finite(actual[matrix]));
        }
        CHECK_FALSE(is_finite(actual[kX]));
        CHECK(is_finite(actual[kY]) == (place == kY));
      }
    }
  });
}

// The first and the last are the neighbours that a tile can overrun into, and that stand in for -1.
DEVICE_TEST("moe: NaN in the matrices of unused experts reaches nothing") {
  for (const DType dtype : kFloats) {
    const MoeCase dense(experts_with_sizes({0, 20, 0, 7, 0}, 2), {.experts = 5, .width = 24, .dtype = dtype},
                        device);
    const MoeCase spoilt = copy_of(dense);
    for (const int64_t unused : {0, 2, 4}) {
      for (const MoeTensor matrix : {kGateUp, kDown}) spoilt.inputs[matrix].select(0, unused).fill_(kNan);
    }
    with_each_kernel_choice([&] {
      expect_same_results(spoilt.results(), dense.results());
      expect_same_results(spoilt.transposed(kGateUp).transposed(kDown).results(),
                          dense.transposed(kGateUp).transposed(kDown).results());
    });
  }
}

DEVICE_TEST("moe: a token's result and gradients have the same bits whatever the other tokens hold") {
  for_each_small_moe(device, [&](const MoeCase& layer) {
    const Tensors expected = layer.results();
    MoeCase other = layer;
    const auto with_other_rows = [](const Tensor& values) {
      const Tensor changed = normal(values.shape(), values.device(), values.dtype()) * 8;
      changed.slice(0, 1, 4).copy_(values.slice(0, 1, 4));
      return changed;
    };
    for (const MoeTensor input : {kX, kWeights, kResidual}) {
      other.inputs[input] = with_other_rows(layer.inputs[input]);
    }
    other.dy = with_other_rows(layer.dy);
    const Tensors actual = other.results();
    for (const MoeTensor result : {kX, kWeights, kY}) {
      expect_same_bits(actual[result].slice(0, 1, 4), expected[result].slice(0, 1, 4));
    }
  });
}

}  // namespace
}  // namespace backreel::testing

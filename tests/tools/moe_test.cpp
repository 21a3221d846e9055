#include "tests/ops/moe/moe_testing.h"
#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

constexpr std::array kInputNames{"x", "weights", "gate_up", "down", "residual"};
constexpr std::array kResultNames{"dx", "dweights", "dgate_up", "ddown", "dresidual", "y"};

// Expert 1 has one token, and the last has none.
MoeCase uneven_layer(Device device, DType dtype, ExpertActivation activation = ExpertActivation::swiglu) {
  return {experts_with_sizes({50, 1, 24, 0}, 2),
          {.width = 48, .hidden = 24, .dtype = dtype, .activation = activation},
          device};
}

TensorMap named(const Tensors& results) {
  TensorMap tensors;
  for (size_t i = 0; i < results.size(); ++i) tensors[kResultNames[i]] = results[i];
  return tensors;
}

Command moe_results(const MoeCase& layer) {
  constexpr std::array kActivationNames{"swiglu", "geglu", "squared_relu"};
  Command command{{"moe"}, {{"experts", layer.experts}, {"dy", layer.dy}}};
  for (size_t i = 0; i < layer.inputs.size(); ++i) command.tensors[kInputNames[i]] = layer.inputs[i];
  if (layer.activation != ExpertActivation::swiglu) {
    command = command.with({}, {"--activation", kActivationNames.at(static_cast<size_t>(layer.activation))});
  }
  return command.with(named(layer.results()));
}

DEVICE_TEST("backreel-check: moe passes right results, and fails one wrong element") {
  for (const DType dtype : kFloats) {
    for (const ExpertActivation activation : kExpertActivations) {
      const Command right = moe_results(uneven_layer(device, dtype, activation));
      right.expect(kPasses, "PASSED");
      const std::string name = any_of(kResultNames);
      right.with({{name, with_wrong_last(right.tensors.at(name), 3)}}).expect(kFails, name + ": 1 of");
    }
  }
}

CPU_TEST("backreel-check: moe passes right results and fails wrong ones at any scale") {
  for (const DType dtype : {bf16, f32}) {
    for (const double scale : {1e-6, 1.0, 1e3}) {
      INFO(printed(dtype), " at ", scale);
      MoeCase layer = uneven_layer(device, dtype);
      layer.inputs.pop_back();
      layer.inputs[kX] = layer.inputs[kX] * scale;
      layer.dy = layer.dy * scale;
      const Command right = moe_results(layer);
      right.expect(kPasses);
      for (const std::string name : {"y", "dx", "dweights", "dgate_up", "ddown"}) {
        right.with({{name, right.tensors.at(name) * (dtype == bf16 ? 1.1 : 1.001)}})
            .expect(kFails, name + ": ");
      }
    }
  }
}

CPU_TEST("backreel-check: moe passes inputs of one sign, and two experts that nearly cancel") {
  MoeCase layer = uneven_layer(device, bf16).changed([](const Tensor& values) { return abs(values); });
  moe_results(layer).expect(kPasses);
  layer.experts = tensor({0, 1}).expand(layer.experts.shape());
  layer.inputs[kWeights].fill_(1);
  layer.inputs[kGateUp].select(0, 1).copy_(layer.inputs[kGateUp].select(0, 0));
  layer.inputs[kDown].select(0, 1).copy_(layer.inputs[kDown].select(0, 0) * -1.01);
  moe_results(layer).expect(kPasses);
}

CPU_TEST("backreel-check: moe fails the results of a layer that differs a little") {
  const MoeCase layer = uneven_layer(device, bf16);
  const Command right = moe_results(layer);
  const auto expect_fails = [&](MoeTensor changed, const Tensor& values,
                                const std::vector<MoeTensor>& wrong) {
    MoeCase other = layer;
    other.inputs[changed] = values;
    const Tensors results = other.results();
    for (const MoeTensor result : wrong) {
      right.with({{kResultNames[result], results[result]}})
          .expect(kFails, kResultNames[result] + std::string(": "));
    }
  };
  const Tensors halves = split(layer.inputs[kGateUp], 24, 1);
  expect_fails(kGateUp, cat({halves[1], halves[0]}, 1), {kY, kX, kWeights, kGateUp, kDown});
  // One lost feature of each sum, and then one lost slot.
  expect_fails(kX, where(arange(48) == 47, 0, layer.inputs[kX]), {kY, kX, kWeights, kGateUp, kDown});
  expect_fails(kDown, where(arange(24) == 23, 0, layer.inputs[kDown]), {kY, kX, kWeights, kGateUp});
  const Tensor weights = layer.inputs[kWeights].clone();
  weights.reshape({-1}).select(0, argmax((layer.experts == 0).to(i32)).item<int64_t>()).fill_(0);
  expect_fails(kWeights, weights, {kY, kX, kGateUp, kDown});
  expect_fails(kResidual, zeros_like(layer.dy), {kY});
  right.with({}, {"--activation", "geglu"}).expect(kFails, "y: ");
}

CPU_TEST("backreel-check: moe needs exact zeros for an unused expert and for -1, whose inputs may be NaN") {
  MoeCase layer = uneven_layer(device, bf16);
  layer.experts.select(0, -1).fill_(-1);
  for (const MoeTensor input : {kX, kWeights, kGateUp, kDown}) layer.inputs[input].select(0, -1).fill_(kNan);
  const Command right = moe_results(layer);
  right.expect(kPasses);
  for (const std::string name : {"dx", "dweights", "dgate_up", "ddown"}) {
    for (const double error : {1e-20, kNan}) {
      right.with({{name, with_wrong_last(right.tensors.at(name), error)}}).expect(kFails, name + ": 1 of");
    }
  }
}

CPU_TEST("backreel-check: moe's flags, and its bad input") {
  const MoeCase layer = uneven_layer(device, bf16);
  const Command right = moe_results(layer);
  Command transposed = right;
  for (const char* name : {"gate_up", "down", "dgate_up", "ddown"}) {
    transposed.tensors[name] = right.tensors.at(name).transpose(1, 2);
  }
  transposed.with({}, {"--transposed"}).expect(kPasses);
  transposed.with({{"ddown", right.tensors.at("ddown")}}, {"--transposed"})
      .expect(kFails, "should be floats of shape [4,24,48]");
  transposed.expect(kRefuses, "down must be [E, D, N]");

  Command widened = right;
  for (auto& [name, values] : widened.tensors) values = values.to(name == "experts" ? i32 : f32);
  widened.expect(kFails, "pass --precision bf16");
  widened.with({}, {"--precision", "bf16"}).expect(kPasses);

  const Command forward = right.with(named(Tensors(kY))).with({{"dy", {}}});
  forward.expect(kPasses);
  forward.with({{"y", with_wrong_last(right.tensors.at("y"), 3)}}).expect(kFails, "y: 1 of");
  right.with({{"dy", {}}}).expect(kRefuses, "to check dx it must also hold dy");
  right.with({{"residual", {}}}).expect(kRefuses, "to check dresidual it must also hold residual");
  right.with({{"dy", layer.dy.slice(0, 1)}}).expect(kRefuses, "dy must be");
  right.with({{"experts", layer.experts + 2}}).expect(kRefuses, "experts must be from -1 to 3");
  right.with({{"experts", layer.experts.to(f32)}}).expect(kRefuses, "experts must be integers");
  right.with({{"x", layer.inputs[kX].to(i32)}}).expect(kRefuses, "x must be floats");
  right.with({}, {"--activation", "squared_relu"}).expect(kRefuses, "gate_up must be [4,24,48]");
  right.with({}, {"--activation", "relu"}).expect(kRefuses, "geglu");
}

}  // namespace
}  // namespace backreel::testing::checking

// For compare_with_fla.py: rwkv_answers QUESTIONS ANSWERS, both safetensors files. It runs the block if the
// questions hold its input, x, and else the op alone. The gradient of NAME is called dNAME.
#include <iostream>

#include "examples/train_language_model/rwkv7_block.h"

namespace {

namespace br = backreel;

void backward(const br::TensorMap& outputs, const br::TensorMap& in) {
  br::Tensors terms;
  for (const auto& [name, output] : outputs) terms.push_back(br::sum(output * in.at("d" + name)).to(br::f32));
  br::sum(br::stack(terms)).backward();
}

br::TensorMap run_op(br::TensorMap in) {
  const auto leaf = [&](const char* name) { return in.at(name).set_requires_grad(); };
  const auto [y, state] =
      br::rwkv7(leaf("r"), leaf("w"), leaf("k"), leaf("v"), leaf("a"), leaf("b"), {.state = leaf("state")});
  br::TensorMap answers{{"y", y}, {"final", state}};
  backward(answers, in);
  for (const std::string name : {"r", "w", "k", "v", "a", "b", "state"}) {
    answers["d" + name] = in.at(name).grad();
  }
  return answers;
}

br::TensorMap run_block(br::TensorMap in) {
  const br::Tensor x = in.at("x").set_requires_grad();
  const br::Tensor v_first = in.contains("v_first") ? in.at("v_first").set_requires_grad() : br::Tensor{};
  const lm::Rwkv7Block block(
      {.width = x.size(2), .layer = in.at("layer").item<int>(), .layers = in.at("layers").item<int>()},
      x.dtype(), x.device());
  br::TensorMap answers;
  for (const auto& [name, parameter] : block.parameters()) {
    answers["initial." + name] = parameter.detach().clone();
    parameter.detach().copy_(in.at(name).reshape(parameter.shape()));
  }

  const br::Shape by_head{x.size(0), x.size(1), -1, 64};
  const auto result = block(
      x, {.v_first = v_first.defined() ? v_first.reshape(by_head) : v_first, .cu_seqlens = in["cu_seqlens"]});
  br::TensorMap outputs{{"y", result.y}};
  if (!v_first.defined()) outputs["v"] = result.v_first.reshape(x.shape());
  backward(outputs, in);

  answers.merge(outputs);
  answers["dx"] = x.grad();
  if (v_first.defined()) answers["dv_first"] = v_first.grad();
  for (const auto& [name, parameter] : block.parameters()) answers["d" + name] = parameter.grad();
  return answers;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("it takes QUESTIONS ANSWERS");
  const br::TensorMap questions = br::load_safetensors(argv[1], br::Device::best());
  br::save_safetensors(argv[2], questions.contains("x") ? run_block(questions) : run_op(questions));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "rwkv_answers: " << error.what() << '\n';
  return 1;
}

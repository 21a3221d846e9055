#pragma once

#include "examples/published_model/trainer.h"
#include "examples/published_model/weights.h"

// The example's answers to the questions that answers.py describes, and puts to transformers.
namespace published {

inline br::TensorMap generation_answers(const Model& model, const br::TensorMap& questions) {
  const auto count = questions.at("tokens").item<std::int64_t>();
  br::TensorMap answers;
  for (const auto& [name, prompt] : questions) {
    if (!name.starts_with("prompt/")) continue;
    Cache cache = model.new_cache(prompt.numel() + count);
    br::Tensors kept;
    br::Tensors greedy;
    for (std::int64_t i = 0; i < count; ++i) {
      const br::Tensor logits = model.next_logits((i == 0 ? prompt : greedy.back()).unsqueeze(0), cache);
      if (i % questions.at("stride").item<std::int64_t>() == 0) kept.push_back(logits);
      greedy.push_back(br::argmax(logits, 0, true));
    }
    const std::string number = name.substr(name.find('/'));
    answers["logits" + number] = br::stack(kept);
    answers["greedy" + number] = br::cat(greedy);
  }
  return answers;
}

inline br::TensorMap training_answers(Model& model, const br::TensorMap& questions, bool recompute = false) {
  for (auto [name, parameter] : model.parameters()) {
    if (name.ends_with(".lora_a")) parameter.copy_(questions.at(name));
  }
  const br::Tensor& windows = questions.at("windows");
  Trainer trainer(
      model, {.steps = windows.size(0), .lr = questions.at("lr").item<double>(), .recompute = recompute});
  br::Tensors losses;
  for (const br::Tensor& batch : br::unbind(windows)) losses.push_back(trainer.step(batch));
  model.merge_adapters();
  Cache cache = model.new_cache(windows.size(2));
  return {{"losses", br::stack(losses)},
          {"logits", model.next_logits(windows.select(0, 0).slice(0, 0, 1), cache)}};
}

// The model that the questions are about.
inline Model model_for(const std::filesystem::path& folder, const br::TensorMap& questions, br::DType dtype,
                       br::Device device) {
  const auto adapter = questions.find("model.layers.0.self_attn.o_proj.lora_a");
  const Purpose purpose = questions.contains("windows") ? Purpose::training : Purpose::generation;
  return WeightFiles(folder).load(read_config(folder, purpose), dtype, device,
                                  adapter == questions.end() ? 0 : adapter->second.size(0));
}

}  // namespace published

// The C++ side of measure_calls.py, which loads it: the same calls on the same values, with no Python between
// them.
#include <backreel/backreel.h>
#include <backreel/dlpack.h>

#include <map>
#include <string>

namespace {

namespace br = backreel;
using In = const br::Tensors&;

const std::map<std::string, br::Tensor (*)(In)> kOps{
    {"gmm", [](In x) { return br::gmm(x[0], x[1], x[2]); }},
    {"moe", [](In x) { return br::moe(x[0], x[1], x[2], x[3], x[4]); }},
    {"attention", [](In x) { return br::attention(x[0], x[1], x[2], {.causal = true}); }},
    {"sparse_attention", [](In x) { return br::sparse_attention(x[0], x[1], x[1].slice(3, 0, 512), x[2]); }},
    {"indexer_topk", [](In x) { return br::indexer_topk(x[0], x[1], x[2], {}, x[3], x[4].numel()); }},
    {"linear_cross_entropy", [](In x) { return br::linear_cross_entropy(x[0], x[1], x[2]); }},
    {"token_shift", [](In x) { return br::token_shift(x[0]); }},
    {"rwkv7", [](In x) { return br::rwkv7(x[0], x[1], x[2], x[3], x[4], x[5]).y; }},
    {"nearest", [](In x) { return br::nearest(x[0], x[1]); }},
    {"knn", [](In x) { return br::knn(x[0], x[1], x[2].numel()).indices; }},
    {"topk_selector", [](In x) { return br::topk_selector(x[0], {}, {}, x[1].numel()); }}};

br::Tensors inputs;

}  // namespace

extern "C" {

void clear_inputs() {
  const br::Device device = inputs.empty() ? br::Device::cpu() : inputs[0].device();
  inputs.clear();
  br::empty_cache(device);
}

// A copy, so that the tape treats it as its own.
void add_input(DLManagedTensor* tensor, bool is_tracked) {
  inputs.push_back(br::from_dlpack(tensor).clone().set_requires_grad(is_tracked));
}

// With `has_backward`, the last input is the result's gradient.
void call(const char* name, int count, bool has_backward) {
  const auto op = kOps.at(name);
  for (int i = 0; i < count; ++i) {
    const br::Tensor y = op(inputs);
    if (!has_backward) continue;
    y.backward(inputs.back());
    for (br::Tensor& input : inputs) input.clear_grad();
  }
}
}

#include <numbers>
#include <span>

#include "tests/tools/check_testing.h"

namespace backreel::testing::checking {
namespace {

constexpr int64_t kChunk = 64;
constexpr int64_t kKeys = 16;
constexpr int64_t kValues = 8;
constexpr std::array kInputNames{"r", "w", "k", "v", "a", "b", "state"};
constexpr std::array kResultNames{"y", "state_out", "dr", "dw", "dk", "dv", "da", "db", "dstate"};

// Packed sequences, with inputs as RWKV-7 makes them.
Command inputs_for(const std::vector<int64_t>& starts, Device device, DType dtype, int64_t heads = 1) {
  const auto draw = [&](int64_t width) { return normal({1, starts.back(), heads, width}, device, dtype); };
  const Shape states{std::ssize(starts) - 1, heads, kKeys, kValues};
  const Tensor kappa = normalize(draw(kKeys), 3);
  return {{"rwkv7", "--scale", "0.5"},
          {{"r", draw(kKeys)},
           {"w", sigmoid(draw(kKeys)) * -0.6065},
           {"k", draw(kKeys)},
           {"v", draw(kValues)},
           {"a", -kappa},
           {"b", kappa * sigmoid(draw(kKeys))},
           {"cu_seqlens", tensor(starts)},
           {"state", normal(states, device, dtype == f64 ? f64 : f32)},
           {"dy", draw(kValues)},
           {"dstate_out", normal(states, device, dtype == f64 ? f64 : f32)}}};
}

using Kernel = std::function<Rwkv7(const Tensors& in, const Tensor& cu_seqlens)>;

Rwkv7 library(const Tensors& in, const Tensor& cu_seqlens) {
  return rwkv7(in[0], in[1], in[2], in[3], in[4], in[5],
               {.cu_seqlens = cu_seqlens, .state = in[6], .scale = 0.5});
}

Command with_results(const Command& given, const Kernel& kernel = library) {
  Tensors in;
  for (const char* name : kInputNames) in.push_back(leaf(given.tensors.at(name)));
  const auto [y, state] = kernel(in, given.tensors.at("cu_seqlens"));
  (sum((y * given.tensors.at("dy")).to(state.dtype())) + sum(state * given.tensors.at("dstate_out")))
      .backward();
  TensorMap results{{"y", y.detach()}, {"state_out", state.detach()}};
  for (size_t i = 0; i < in.size(); ++i) results[kResultNames[i + 2]] = in[i].grad();
  return given.with(results);
}

// The usual chunked algorithm for one head of one sequence. Each operand of a product is rounded to bf16, and
// so is its gradient.
Rwkv7 chunked_in_bf16(const Tensors& in, const Tensor& /*cu_seqlens*/) {
  const auto rounded = [](const Tensor& x) { return x.to(bf16).to(f32); };
  const auto times = [&](const Tensor& x, const Tensor& y) { return matmul(rounded(x), rounded(y)); };
  Tensor state = in[6].reshape({kKeys, kValues});
  Tensors outputs;
  for (int64_t start = 0; start < in[0].size(1); start += kChunk) {
    const auto part = [&](int i) {
      return in[i].slice(1, start, start + kChunk).squeeze(2).squeeze(0).to(f32);
    };
    const Tensor decayed = cumsum(part(1), 0);
    const Tensor r = part(0) * exp(decayed);
    const Tensor a = part(4) * exp(decayed - part(1));
    const Tensor k = (part(2) * exp(-decayed)).transpose(0, 1);
    const Tensor b = (part(5) * exp(-decayed)).transpose(0, 1);
    const Tensor v = part(3);
    const Tensor ab = tril(times(a, b), -1);
    Tensors rows = unbind(triu(tril(ones_like(ab))));
    for (int64_t i = 1; i < std::ssize(rows); ++i) {
      rows[i] = rows[i] + matmul(ab.slice(0, i, i + 1), stack(rows)).squeeze(0);
    }
    const Tensor u = times(stack(rows), times(a, state) + times(tril(times(a, k), -1), v));
    outputs.push_back(times(r, state) + times(tril(times(r, b)), u) + times(tril(times(r, k)), v));
    state = exp(decayed.select(0, -1)).unsqueeze(1) * (state + times(b, u) + times(k, v));
  }
  return {(cat(outputs) * 0.5).to(bf16).reshape(in[3].shape()), state.reshape(in[6].shape())};
}

DEVICE_TEST("backreel-check: rwkv7 passes right results, and says where one wrong element is") {
  for (const DType dtype : kFloats) {
    const Command right = with_results(inputs_for({0, 1, 1, 67}, device, dtype, 2));
    right.expect(kPasses, "PASSED");
    const auto expect_found = [&](const std::string& name, const std::string& place) {
      right.with({{name, with_wrong_last(right.tensors.at(name), 20)}})
          .expect(kFails, "the first is at " + place);
    };
    expect_found(any_of(std::array{"y", "dv"}), "token 65 of the 66 in sequence 2, head 1, channel 7");
    expect_found(any_of(std::array{"state_out", "dstate"}), "sequence 2, head 1, row 15, column 7");
  }
}

CPU_TEST("backreel-check: rwkv7 passes a chunked kernel in bf16, also with keys that are alike") {
  const Command usual = inputs_for({0, 150}, device, bf16);
  const auto first_token = [&](const char* name) {
    return usual.tensors.at(name).slice(1, 0, 1).expand(usual.tensors.at(name).shape());
  };
  const Tensor kappa = normalize(first_token("a") + usual.tensors.at("a"), 3);
  const Tensor no_decay = zeros_like(kappa);
  for (const TensorMap& changes :
       {TensorMap{}, TensorMap{{"w", no_decay}},
        TensorMap{{"w", no_decay}, {"k", kappa}, {"a", -kappa}, {"b", kappa}},
        TensorMap{{"w", usual.tensors.at("w") * 0.01}, {"k", first_token("k")}, {"v", first_token("v")}}}) {
    with_results(usual.with(changes), chunked_in_bf16).expect(kPasses);
  }
}

CPU_TEST("backreel-check: rwkv7 fails a tenth too much of any result, at any scale") {
  const Command usual = inputs_for({0, 40}, device, bf16);
  for (const double scale : {1e-8, 1e8}) {
    Command scaled = usual;
    for (const char* name : {"v", "state", "dy", "dstate_out"}) {
      scaled.tensors[name] = usual.tensors.at(name) * scale;
    }
    const Command right = with_results(scaled);
    right.expect(kPasses);
    for (const std::string name : kResultNames) {
      right.with({{name, right.tensors.at(name) * 1.1}}).expect(kFails, name + ": ");
    }
  }
}

CPU_TEST("backreel-check: rwkv7's tolerance does not grow with the length, even with no decay") {
  const Command usual = inputs_for({0, 2000}, device, bf16);
  const Command right = with_results(usual.with({{"w", zeros_like(usual.tensors.at("w"))}}));
  const Tensor y = right.tensors.at("y");
  right.with({{"y", cat({y.slice(1, 0, 1990), y.slice(1, 1990) * 1.1}, 1)}})
      .expect(kFails, "the first is at token 199");
}

CPU_TEST("backreel-check: rwkv7 fails the usual mistakes, and says where they start") {
  const Command given = inputs_for({0, 10, 80}, device, bf16);
  with_results(given).expect(kPasses);
  const auto expect_fails = [&](const std::string& place, const Kernel& kernel) {
    const Command wrong = with_results(given, kernel);
    wrong.expect(kFails, "dr: ");
    Command only_y = wrong;
    for (const char* name : std::span(kResultNames).subspan(1)) only_y.tensors.erase(name);
    only_y.expect(kFails, "the first is at token " + place);
  };
  const auto expect_inputs_fail = [&](const std::function<void(Tensors&)>& change,
                                      const std::string& place = "0 of the 10 in sequence 0") {
    expect_fails(place, [&](Tensors in, const Tensor& cu_seqlens) {
      change(in);
      return library(in, cu_seqlens);
    });
  };
  // w as the logarithm of the negated logarithm, as the logarithm to base 2, and as the decay's size.
  expect_inputs_fail([](Tensors& in) { in[1] = -exp(in[1]); });
  expect_inputs_fail([](Tensors& in) { in[1] = in[1] * std::numbers::ln2; });
  expect_inputs_fail([](Tensors& in) { in[1] = log(-in[1]); });
  // a reads the decayed state, or the one that has the token's key and value.
  expect_inputs_fail([](Tensors& in) { in[4] = in[4] * exp(in[1]); }, "");
  expect_inputs_fail([](Tensors& in) { in[2] = in[2] + in[5] * sum(in[4] * in[2], 3, true); });
  // The decay follows the update.
  expect_inputs_fail([](Tensors& in) {
    for (const int i : {2, 5}) in[i] = in[i] * exp(in[1]);
  });
  // The scale is forgotten, and the state is read as [V, K].
  expect_inputs_fail([](Tensors& in) { in[0] = in[0] * 2; });
  expect_inputs_fail([](Tensors& in) { in[6] = in[6].reshape({2, 1, kValues, kKeys}).transpose(2, 3); });
  // The last, partial chunk lacks its own keys.
  expect_inputs_fail([](Tensors& in) { in[2] = where(arange(80).reshape({80, 1, 1}) < 74, in[2], 0); },
                     "64 of the 70 in sequence 1");
  // The state is dropped between chunks, and leaks from one sequence into the next.
  expect_fails("64 of the 70 in sequence 1", [](Tensors in, const Tensor& /*cu_seqlens*/) {
    in[6] = cat({in[6], zeros_like(in[6].slice(0, 1))});
    const auto [y, states] = library(in, tensor({0, 10, 74, 80}));
    return Rwkv7{y, index_select(states, 0, tensor({0, 2}))};
  });
  expect_fails("0 of the 70 in sequence 1", [](Tensors in, const Tensor& cu_seqlens) {
    in[6] = cat({in[6].slice(0, 0, 1), library(in, cu_seqlens).state.slice(0, 0, 1)});
    return library(in, cu_seqlens);
  });
}

CPU_TEST("backreel-check: rwkv7 takes a batch, any decay, and either upstream gradient alone") {
  Command given = inputs_for({0, 6, 12}, device, f32, 2);
  given.tensors["w"] = where(arange(kKeys) < 4, -kInf, given.tensors.at("w") * 80);
  Command batch = with_results(given).with({{"cu_seqlens", {}}});
  for (auto& [name, values] : batch.tensors) {
    if (values.size(0) == 1) values = values.reshape({2, 6, 2, -1});
  }
  batch.expect(kPasses);
  batch.with({{"dr", with_wrong_last(batch.tensors.at("dr"), 1)}})
      .expect(kFails, "the last is at token 5 of the 6 in sequence 1, head 1, channel 15");
  for (const char* absent : {"dy", "dstate_out", "state"}) {
    const Command right = with_results(given.with({{absent, zeros_like(given.tensors.at(absent))}}));
    right.with({{absent, {}}}).expect(kPasses);
    with_results(given).with({{absent, {}}}).expect(kFails, "dw: ");
  }
}

CPU_TEST("backreel-check: rwkv7's flags, and its bad input") {
  const Command right = with_results(inputs_for({0, 2, 5}, device, bf16));
  Command transposed = right;
  for (const char* name : {"state", "state_out", "dstate", "dstate_out"}) {
    transposed.tensors[name] = right.tensors.at(name).transpose(2, 3);
  }
  transposed.with({}, {"--transposed"}).expect(kPasses);
  transposed.with({{"dstate", right.tensors.at("dstate")}}, {"--transposed"})
      .expect(kFails, "should be floats of shape [2,1,8,16]");
  transposed.expect(kRefuses, "state must be [2,1,16,8]");
  right.with({}, {"--transposed"}).expect(kRefuses, "with V = 8 and K = 16, but is [2,1,16,8]");

  Command{{"rwkv7"}, right.tensors}.expect(kFails, "y: ");
  Command{{"rwkv7", "--scale", "nan"}, right.tensors}.expect(kRefuses, "--scale must be finite");
  right.with({{"w", exp(right.tensors.at("w"))}}).expect(kRefuses, "w must be the logarithm of the decay");
  right.with({{"dy", {}}, {"dstate_out", {}}})
      .expect(kRefuses, "to check dr it must also hold dy or dstate_out");
  right.with({{"dy", right.tensors.at("r")}}).expect(kRefuses, "dy must be [1,5,1,8]");
  right.with({{"b", right.tensors.at("v")}}).expect(kRefuses, "b must be [1,5,1,16]");
  right.with({{"a", right.tensors.at("a").to(i32)}}).expect(kRefuses, "a must be floats");
  right.with({{"cu_seqlens", tensor({0, 2, 6})}}).expect(kRefuses, "cu_seqlens");
}

}  // namespace
}  // namespace backreel::testing::checking

// Loading into tensors that exist: other dtypes, spare names, and shared memory.
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using Names = std::vector<std::string>;

Names load(const TensorMap& stored, const TensorMap& parameters) {
  const TemporaryFile file;
  save_safetensors(file.path(), stored);
  return load_parameters(file.path(), parameters);
}

DEVICE_TEST("load_parameters: a published model loads, and its spare buffers are returned") {
  const TensorMap published{{"h.0.attn.bias", ones({1, 1, 2, 2})},
                            {"bn.num_batches_tracked", scalar(7, {.dtype = i64})},
                            {"wte.weight", randn({5, 2})}};
  const Tensor tied = leaf(zeros({5, 2}, {.dtype = bf16, .device = device}));
  CHECK(load(published, {{"lm_head.weight", tied}, {"wte.weight", tied}}) ==
        Names{"bn.num_batches_tracked", "h.0.attn.bias"});
  expect_same_bits(tied, published.at("wte.weight").to(bf16));
  EXPECT_ERROR(load(published, {{"wte.weight", tied}, {"wpe.weight", ones({1})}}),
               "missing from the file: 'wpe.weight'");
  EXPECT_ERROR(load(published, {{"bn.num_batches_tracked", ones({})}}), "(i64[] in the file, f32[] here)");
}

DEVICE_TEST("load_parameters: floats are converted as by to(), into any layout") {
  constexpr std::array kAllFloats{f8e4m3fn, f8e5m2, f16, bf16, f32, f64};
  for (const DType from : kAllFloats) {
    for (const DType to : kAllFloats) {
      const Tensor values = normal({3, 5}, Device::cpu(), f64).to(from);
      const Tensor parameter = any_layout(zeros({3, 5}, {.device = device}).to(to));
      CHECK(load({{"w", values}}, {{"w", parameter}}).empty());
      expect_same_bits(parameter, values.to(to));
    }
  }
}

DEVICE_TEST("load_parameters: a value that does not fit is an error, and nothing changes") {
  const Tensor first = zeros({1}, {.device = device});
  const auto load_as = [&](const std::vector<double>& values, DType from, DType to) {
    Tensor parameter = zeros({std::ssize(values)}, {.device = device}).to(to);
    load({{"a", ones({1})}, {"w", tensor(values).to(from)}}, {{"a", first}, {"w", parameter}});
    return parameter;
  };
  EXPECT_ERROR(load_as({1, -65520, kInf}, f32, f16), "'w' holds a value of size 65520, which overflows f16");
  EXPECT_ERROR(load_as({1e5}, bf16, f16), "overflows f16");
  EXPECT_ERROR(load_as({3.4e38}, f32, bf16), "overflows bf16");
  EXPECT_ERROR(load_as({1e39}, f64, f32), "overflows f32");
  EXPECT_ERROR(load_as({500}, f16, f8e4m3fn), "overflows f8e4m3fn");
  const TemporaryFile file(safetensors_bytes(R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},)"
                                             R"("w":{"dtype":"U64","shape":[1],"data_offsets":[4,12]}})",
                                             "1234" + std::string(8, '\xff')));
  EXPECT_ERROR(load_parameters(file.path(), {{"a", first}, {"w", integers({0}, device)}}),
               "the uint64 value");
  expect_values(first, {0});
  expect_values(load_as({65519, -kInf, kNan, 1e-30}, f32, f16), {65504, -kInf, kNan, 0});
}

DEVICE_TEST("load_parameters: tied weights load from one name, or from several that agree") {
  const Tensor values = arange(6).reshape({2, 3}).to(f32);
  using View = std::function<Tensor(const Tensor&)>;
  for (const View& view_of : std::initializer_list<View>{[](const Tensor& x) { return x; },
                                                         [](const Tensor& x) { return x.detach(); },
                                                         [](const Tensor& x) { return x.transpose(0, 1); },
                                                         [](const Tensor& x) { return x.reshape({6}); }}) {
    const Tensor whole = leaf(zeros({2, 3}, {.device = device}));
    const TensorMap parameters{{"a", whole}, {"b", view_of(whole)}};
    Tensor other = values.clone();
    other.select(0, 1).select(0, 2).fill_(9);
    EXPECT_ERROR(load({{"a", values}, {"b", view_of(other)}}, parameters),
                 "'a' and 'b' share memory, but the file gives them different values");
    EXPECT_ERROR(load({}, parameters), "missing from the file: 'a', 'b'");
    expect_exact(whole, zeros({2, 3}));
    for (const TensorMap& stored :
         std::initializer_list<TensorMap>{{{"a", values}},
                                          {{"b", view_of(values)}},
                                          {{"a", values}, {"b", view_of(values)}},
                                          {{"a", values.to(bf16)}, {"b", view_of(values)}}}) {
      whole.detach().zero_();
      CHECK(load(stored, parameters).empty());
      expect_exact(whole, values);
    }
  }
}

DEVICE_TEST("load_parameters: a part of a tensor is no stand-in for the rest") {
  const Tensor fused = zeros({2, 2}, {.device = device});
  const TensorMap parameters{{"fused", fused}, {"k", fused.select(1, 0)}, {"q", fused.select(1, 1)}};
  const Tensor k = tensor({1.0F, 3.0F});
  EXPECT_ERROR(load({{"k", k}}, parameters), "missing from the file: 'fused', 'q'");
  load({{"k", k}, {"q", k + 1}}, parameters);
  expect_values(fused, {1, 2, 3, 4});
  load({{"fused", full({2, 2}, 5)}}, parameters);
  expect_values(fused, {5, 5, 5, 5});
}

DEVICE_TEST("checkpoint files: whatever saves loads") {
  const Tensor weight = leaf(normal({2, 3}, device));
  const Tensor row = normal({3}, device);
  const Tensor scaled = weight * 2;
  TrainingState state{
      {{"transposed", weight.transpose(0, 1)}, {"expanded", row.expand({4, 3})}, {"scaled", scaled}}};
  const TemporaryFile file;
  save_checkpoint(file.path(), state);
  const TensorMap saved{
      {"weight", weight.detach().clone()}, {"row", row.clone()}, {"scaled", scaled.detach().clone()}};
  for (const Tensor& tensor : {weight, row, scaled}) tensor.detach().zero_();
  load_checkpoint(file.path(), state);
  expect_same_tensors({{"weight", weight}, {"row", row}, {"scaled", scaled}}, saved);

  EXPECT_ERROR(load({{"expanded", randn({4, 3})}}, {{"expanded", row.expand({4, 3})}}),
               "'expanded' is expanded, but the file's values differ where its elements repeat");
  expect_same_bits(row, saved.at("row"));
}

}  // namespace
}  // namespace backreel::testing

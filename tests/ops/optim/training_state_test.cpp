#include <cmath>

#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

// Has a 16-bit weight, a strided one, one that is trained only now and then, a buffer and two optimizers.
struct Run {
  explicit Run(Device device)
      : narrow(leaf(normal({4, 3}, device, bf16))),
        strided(leaf(normal({3, 4}, device).transpose(0, 1))),
        rare(leaf(normal({}, device, f64))),
        buffer(zeros({2}, {.dtype = i32, .device = device})),
        adam({narrow, rare}, {.lr = 0.01}),
        sgd({strided}, {.lr = 0.1, .momentum = 0.9}),
        update(capture(device, Function([this](const Tensors& in) { return learn(in[0].defined()); }))) {}

  Tensor learn(bool trains_rare) {
    const Tensor loss = mean(square(narrow.to(f32) * strided - randn({4, 3}, {.device = narrow.device()})));
    (trains_rare ? loss + square(rare).to(f32) : loss).backward();
    for (Optimizer* optimizer : state.optimizers) {
      optimizer->step();
      optimizer->zero_grad();
    }
    buffer.copy_(buffer + 1);
    return loss.detach();
  }

  void train_to(int64_t steps) {
    for (; state.step < steps; ++state.step) {
      update({state.step % 3 == 0 ? buffer.clone() : Tensor{}});
      adam.set_lr(adam.lr() * 0.9);
    }
  }

  std::string saved_bytes() const {
    const TemporaryFile file;
    save_checkpoint(file.path(), state);
    return file.read();
  }

  Tensor narrow, strided, rare, buffer;
  AdamW adam;
  SGD sgd;
  TrainingState state{{{"narrow", narrow}, {"strided", strided}, {"rare", rare}, {"buffer", buffer}},
                      {&adam, &sgd}};
  Function update;
};

// The checkpoint with some changes.
std::string edited(const std::string& bytes, const std::function<void(TensorMap&, Metadata&)>& edit) {
  const TemporaryFile file(bytes);
  TensorMap tensors = load_safetensors(file.path());
  Metadata metadata = SafetensorsFile(file.path()).metadata();
  edit(tensors, metadata);
  save_safetensors(file.path(), tensors, {metadata});
  return file.read();
}

DEVICE_TEST("checkpoint files: a resumed run ends with the bits of one that was not stopped") {
  manual_seed(0xfedcba9876543210);
  Run whole(device);
  whole.train_to(5);
  const TemporaryFile file(whole.saved_bytes());
  whole.train_to(12);
  const std::string expected = whole.saved_bytes();

  manual_seed(1);
  Run resumed(device);
  std::swap(resumed.state.optimizers[0], resumed.state.optimizers[1]);
  // The second time, the step has been captured already.
  for (int round = 0; round < 2; ++round) {
    sum(resumed.strided).backward();  // Of a step that is abandoned.
    load_checkpoint(file.path(), resumed.state);
    CHECK((resumed.state.step == 5 && resumed.saved_bytes() == file.read()));
    resumed.train_to(12);
    expect_same_tensors(resumed.state.parameters, whole.state.parameters);
    CHECK(resumed.saved_bytes() == expected);
  }
}

// These files are never written again.
void expect_whole_sample(const std::string& name, Device device) {
  const Tensor weight = leaf(zeros({2}, {.dtype = bf16, .device = device}));
  const Tensor bias = leaf(zeros({}, {.dtype = f64, .device = device}));
  const Tensor seen = zeros({1}, {.dtype = i32, .device = device});
  AdamW adam({weight}, {.beta1 = 0.5, .beta2 = 0.5, .eps = 0, .weight_decay = 0});
  SGD sgd({bias}, {.momentum = 0.5});
  TrainingState state{{{"weight", weight}, {"bias", bias}, {"seen", seen}}, {&adam, &sgd}};
  load_checkpoint(sample(name), state);
  const Tensor first_draw = randint(0, 1000000, {4});

  CHECK((state.step == 7 && adam.lr() == 0.25 && sgd.lr() == 0.5));
  CHECK(state.metadata == Metadata{{"note", "kept"}});
  expect_same_tensors(state.extras, {{"losses", tensor({3.0, 2.0})}});
  expect_values(weight, {1, -2});
  expect_values(bias, {3});
  expect_values(seen, {42});
  manual_seed(0x8000000000000005);
  for (int draw = 0; draw < 3; ++draw) rand({1});
  expect_same_bits(first_draw, randint(0, 1000000, {4}));

  // The file has a velocity of 4. For the weight it has 1 step, means of [1, -1], mean squares of [1, 1] and
  // a master of [1 + 2^-8, -2]. So gradients of [1, -1] move it by lr / sqrt(3/4).
  (sum(weight * floats({1, -1}, {2}, device, bf16)).to(f64) + bias).backward();
  adam.step();
  sgd.step();
  expect_values(bias, {3 - (0.5 * 3)});
  const double moved = 0.25 / std::sqrt(0.75);
  expect_exact(weight, tensor({1 + 0x1p-8 - moved, -2 + moved}));
}

DEVICE_TEST("checkpoint files: version 1 opens, whole") {
  expect_whole_sample("checkpoint_v1.safetensors", device);
}

DEVICE_TEST("checkpoint files: version 2 opens, whole") {
  expect_whole_sample("checkpoint_v2.safetensors", device);
}

DEVICE_TEST("checkpoint files: an optimizer with other options is refused, unless the change is asked for") {
  const Tensor w = leaf(ones({2}, {.device = device}));
  const TemporaryFile file;
  AdamW first({w}, {.lr = 0.25});
  save_checkpoint(file.path(), {{{"w", w}}, {&first}});
  w.detach().zero_();
  const auto resume = [&](const AdamWOptions& options, const std::vector<std::string>& changed = {}) {
    AdamW optimizer({w}, options);
    TrainingState state{{{"w", w}}, {&optimizer}};
    load_checkpoint(file.path(), state, {changed});
    return optimizer.lr();
  };
  EXPECT_ERROR(
      resume({.beta1 = 0.8, .weight_decay = 0}),
      "beta1 of 'w' is 0.9 in the file and 0.8 here; weight_decay of 'w' is 0.01 in the file and 0 here");
  EXPECT_ERROR(resume({.beta2 = 0.99900001}, {"beta1"}), "is 0.999 in the file and 0.99900001 here");
  EXPECT_ERROR(resume({.eps = 1e-6}), "eps of 'w' is 1e-08 in the file");
  expect_values(w, {0, 0});
  CHECK(resume({.lr = 0.5, .beta2 = 0.95}, {"beta2"}) == 0.25);
  CHECK(resume({.lr = 0.5}, {"lr"}) == 0.5);
  expect_values(w, {1, 1});
}

DEVICE_TEST("checkpoint files: momentum can be turned on and off") {
  const Tensor w = leaf(zeros({1}, {.device = device}));
  const TemporaryFile file;
  SGD plain({w}, {.lr = 1});
  SGD heavy({w}, {.lr = 1, .momentum = 0.5});
  TrainingState with_plain{{{"w", w}}, {&plain}};
  TrainingState with_heavy{{{"w", w}}, {&heavy}};
  const auto step = [&](SGD& optimizer) {
    sum(w).backward();
    optimizer.step();
  };
  save_checkpoint(file.path(), with_plain);
  step(heavy);  // Its velocity must not outlast the load.
  EXPECT_ERROR(load_checkpoint(file.path(), with_heavy), "momentum of 'w' is 0 in the file and 0.5 here");
  load_checkpoint(file.path(), with_heavy, {{"momentum"}});
  step(heavy);
  expect_values(w, {-1});
  save_checkpoint(file.path(), with_heavy);
  load_checkpoint(file.path(), with_plain, {{"momentum"}});
  step(plain);
  expect_values(w, {-2});
}

GPU_TEST("checkpoint files: a fault that a kernel left is thrown before the old file is replaced") {
  const TemporaryFile file("old");
  const Tensor bad_index = integers({5}, device);
  for (const int64_t size : {0, 2}) {
    const TensorMap tensors{{"cpu", ones({2})}, {"gpu", ones({size}, {.device = device})}};
    index_select(ones({2}, {.device = device}), 0, bad_index);
    EXPECT_ERROR(save_checkpoint(file.path(), {tensors}), "index_select");
    index_select(ones({2}, {.device = device}), 0, bad_index);
    EXPECT_ERROR(save_safetensors(file.path(), tensors), "index_select");
  }
  CHECK(file.read() == "old");
}

DEVICE_TEST("checkpoint files: a refused load names the cause and changes nothing") {
  Run source(device);
  source.train_to(2);
  const std::string good = source.saved_bytes();
  Run run(device);
  run.state.metadata["mine"] = "kept";
  const std::string before = run.saved_bytes();
  const auto expect_refusal = [&](const std::string& bytes, const char* cause) {
    EXPECT_ERROR(load_checkpoint(TemporaryFile(bytes).path(), run.state), cause);
    CHECK(run.saved_bytes() == before);
  };
  const auto with = [&](const std::string& name, const Tensor& value) {
    return edited(good, [&](TensorMap& tensors, Metadata&) {
      tensors.erase(name);
      if (value.defined()) tensors[name] = value;
    });
  };
  expect_refusal(with("strided", {}), "missing from the file: 'strided'");
  expect_refusal(with("backreel/optimizer/strided/velocity", {}), "'backreel/optimizer/strided/velocity'");
  expect_refusal(with("z\n", ones({})), R"(extra in the file: 'z\x0a')");
  expect_refusal(with("strided", ones({3, 4})), "'strided' (f32[3,4] in the file, f32[4,3] here)");
  expect_refusal(with("narrow", ones({4, 3})), "'narrow' (f32[4,3] in the file, bf16[4,3] here)");
  expect_refusal(with("backreel/optimizer/strided/lr", scalar(kNan, {.dtype = f64})), "it is damaged");
  expect_refusal(with("backreel/optimizer/rare/steps", scalar(-1, {.dtype = i64})), "after -1 steps");
  expect_refusal(good.substr(0, good.size() - 1), "truncated");
  expect_refusal(edited(good, [](TensorMap&, Metadata& metadata) { metadata.clear(); }), "not a checkpoint");
  const std::string newer = edited(good, [](TensorMap& tensors, Metadata& metadata) {
    tensors.clear();
    metadata["backreel/version"] = "3";
  });
  expect_refusal(newer, "format version '3', but this release reads up to version 2");
  EXPECT_ERROR(load_parameters(TemporaryFile(newer).path(), {}), "format version '3'");
}

CPU_TEST("checkpoint files: one error names every kind of difference, and the first few of each") {
  const TemporaryFile file;
  TensorMap stored{{"shaped", ones({2})}};
  for (int i = 0; i < 10; ++i) stored["x" + std::to_string(i)] = ones({});
  save_checkpoint(file.path(), {stored});
  const Tensor wanted = leaf(ones({}));
  AdamW optimizer({wanted});
  TrainingState state{{{"wanted", wanted}, {"shaped", ones({3})}}, {&optimizer}};
  const std::string error = error_from([&] { load_checkpoint(file.path(), state); });
  expect_contains(error, "missing from the file: 'wanted', 'backreel/optimizer/wanted/lr'");
  expect_contains(error, "'x7' and 2 more; of another shape or dtype: 'shaped'");
}

DEVICE_TEST("checkpoint files: the parameters load alone, from a checkpoint or from plain weights") {
  Run source(device);
  source.train_to(2);
  const TemporaryFile checkpoint(source.saved_bytes());
  const TemporaryFile plain;
  save_safetensors(plain.path(), source.state.parameters);
  for (const TemporaryFile* file : {&checkpoint, &plain}) {
    const Run target(Device::cpu());
    const Tensor loss = sum(square(target.strided));
    manual_seed(3);
    load_parameters(file->path(), target.state.parameters);
    expect_same_tensors(target.state.parameters, source.state.parameters);
    const Tensor next = rand({2});
    manual_seed(3);
    expect_same_bits(next, rand({2}));
    EXPECT_ERROR(loss.backward(), "modified in place");
  }
}

CPU_TEST("checkpoint files: tied weights may have two names") {
  const Tensor tied = leaf(ones({2}));
  AdamW optimizer({tied});
  TrainingState state{{{"embedding", tied}, {"head", tied}}, {&optimizer}};
  const TemporaryFile file;
  save_checkpoint(file.path(), state);
  tied.detach().zero_();
  load_checkpoint(file.path(), state);
  expect_values(tied, {1, 1});
  const std::string untied =
      edited(file.read(), [](TensorMap& tensors, Metadata&) { tensors["head"].fill_(4); });
  EXPECT_ERROR(load_checkpoint(TemporaryFile(untied).path(), state), "'embedding' and 'head' share memory");
  expect_values(tied, {1, 1});
}

CPU_TEST("checkpoint files: a state that could not come back is refused") {
  const TemporaryFile file;
  const Tensor x = leaf(ones({2}));
  SGD first({x});
  SGD second({x});
  const auto save = [&](const TrainingState& state) { save_checkpoint(file.path(), state); };
  EXPECT_ERROR(save({{{"x", x.detach()}}, {&first}}),
               "optimizer 0 has a parameter, f32[2] cpu, that is not among");
  EXPECT_ERROR(save({{{"x", x}}, {&first, &second}}), "parameter 'x' has two optimizers");
  EXPECT_ERROR(save({{{"x", x}}, {nullptr}}), "optimizer 0 is null");
  EXPECT_ERROR(save({{{"x", Tensor{}}}}), "parameter 'x' is undefined");
  EXPECT_ERROR(save({{{"backreel/step", x}}}), "starts as a checkpoint's own do");
  EXPECT_ERROR(save({.parameters = {}, .metadata = {{"backreel/version", "2"}}}), "is a checkpoint's own");
  CHECK(!std::filesystem::exists(file.path()));
}

}  // namespace
}  // namespace backreel::testing

// Which cases the benchmark picks, how it checks them, and what it times them against.
#include <cmath>
#include <map>
#include <numeric>

#include "bench/harness/all_benchmarks.h"
#include "bench/harness/checking.h"
#include "bench/harness/format.h"
#include "bench/harness/measure.h"
#include "bench/harness/resident.h"
#include "bench/harness/selection.h"
#include "bench/ops/nearest_clouds.h"
#include "bench/ops/step_batches.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using namespace bench;

const Benchmark* benchmark_named(const std::string& name) {
  return &*std::ranges::find(all_benchmarks(), name, &Benchmark::name);
}

std::vector<Case> cases_of(const Selection& selection, std::uint64_t seed = 0) {
  return select_cases(selection, Device::cpu(), seed);
}

// Every variant and dtype of every op, with no switch and with all.
std::vector<Case> small_cases() {
  const std::map<std::string, Sizes> shapes{{"gmm", {5, 70, 24, 40}},
                                            {"moe", {23, 8, 6, 5, 2}},
                                            {"token_shift", {2, 50, 19}},
                                            {"rwkv7", {3, 7, 2, 8}},
                                            {"rwkv7_block", {2, 5, 2, 8}},
                                            {"topk", {20, 90, 7}},
                                            {"nearest", {31, 23, 5, 3}},
                                            {"knn", {23, 23, 5, 3, 4}},
                                            {"knn_index", {5, 23, 5, 4}},
                                            {"kmeans", {60, 3, 2}},
                                            {"step", {16, 2, 3, 24, 3, 10}},
                                            {"tape", {50, 7}},
                                            {"attention", {3, 20, 20, 4, 2, 8}},
                                            {"indexer", {2, 9, 20, 3, 8, 5}},
                                            {"sparse_attention", {2, 9, 11, 4, 2, 8, 6, 5}},
                                            {"head", {20, 8, 37}},
                                            {"linear", {9, 7, 11}},
                                            {"model", {37, 16, 1, 2, 1, 8, 3, 2, 1, 5}}};
  std::vector<Case> cases;
  for (const Benchmark& benchmark : all_benchmarks()) {
    const auto dtypes = benchmark.name == "tape" ? std::vector{f32} : std::vector{bf16, f16, f32};
    for (Case c : cases_of({.benchmark = &benchmark,
                            .shapes = {shapes.at(benchmark.name)},
                            .variants = benchmark.variants,
                            .dtypes = dtypes})) {
      cases.push_back(c);
      for (const Switch& option : benchmark.switches) c.switches.push_back(option.name);
      if (std::ranges::count(hard_cloud_variants(), c.variant) > 0) std::erase(c.switches, "backward");
      if (!c.switches.empty()) cases.push_back(c);
    }
  }
  return cases;
}

Tensors with_element_changed(Tensors answer, std::size_t which, std::int64_t position) {
  answer[which] = answer[which].detach().clone();
  Tensor element = answer[which].reshape({-1}).select(0, position);
  // Adding 1 would not change a large float, or NaN.
  const auto value = element.item<double>();
  element.fill_(std::abs(value) < 1e6 ? value + 1 : 0);
  if (element.item<double>() == value) element.fill_(0);
  return answer;
}

Fixture gmm_fixture(Machine& machine, const Sizes& shape, const std::string& variant,
                    const Names& switches = {}) {
  const Benchmark* gmm = benchmark_named("gmm");
  return gmm->set_up({gmm, "custom", shape, variant, f32, switches}, machine);
}

Fixture moe_fixture(Machine& machine, const Sizes& shape, const std::string& variant, const Names& switches) {
  const Benchmark* moe = benchmark_named("moe");
  return moe->set_up({moe, "custom", shape, variant, f32, switches}, machine);
}

DEVICE_TEST("bench: each check passes the right answer, and rejects one wrong element in any tensor") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  for (const Case& c : small_cases()) {
    INFO(full_label(c));
    const Fixture fixture = c.benchmark->set_up(c, *machine);
    const Tensors answer = fixture.answer();
    CHECK_NOTHROW(fixture.check(answer));
    for (std::size_t which = 0; which < answer.size(); ++which) {
      CHECK_THROWS_AS(fixture.check(with_element_changed(answer, which, 0)), WrongAnswer);
      CHECK_THROWS_AS(fixture.check(with_element_changed(answer, which, -1)), WrongAnswer);
    }
    CHECK_NOTHROW(measure(fixture, *machine, {.min_rounds = 1, .target_seconds = 0, .cpu_turn_seconds = 0}));
    CHECK_NOTHROW(fixture.check(fixture.answer()));
  }
}

DEVICE_TEST("bench: gmm's check covers the largest group and an empty one") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Fixture fixture = gmm_fixture(*machine, {200, 300, 1, 1}, "even");
  const Sizes& sizes = fixture.group_sizes;
  const auto [smallest, largest] = std::ranges::minmax_element(sizes);
  REQUIRE(*smallest == 0);
  for (const auto group : {smallest, largest}) {
    CHECK_THROWS_AS(fixture.check(with_element_changed(fixture.answer(), 2, group - sizes.begin())),
                    WrongAnswer);
  }
}

DEVICE_TEST("bench: gmm's check accepts the precision of TF32 only where it is allowed") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const auto check_with_ten_bits = [&](const Names& switches) {
    const Fixture fixture = gmm_fixture(*machine, {2, 40, 64, 64}, "even", switches);
    Tensors answer = fixture.answer();
    answer[0] = answer[0].to(f16).to(f32);
    fixture.check(answer);
  };
  CHECK_NOTHROW(check_with_ten_bits({"allow-tf32"}));
  CHECK_THROWS_AS(check_with_ten_bits({}), WrongAnswer);
}

DEVICE_TEST("bench: nearest's check compares every row with the direct kernel's") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* nearest = benchmark_named("nearest");
  // With this many points the reference takes them in chunks, between which there are ties.
  const Fixture fixture =
      nearest->set_up({nearest, "custom", {40, 2100, 2, 1}, "duplicates", f32, {"direct"}}, *machine);
  const Tensors answer = fixture.answer();
  CHECK_NOTHROW(fixture.check(answer));
  for (std::int64_t row = 0; row < 40; ++row) {
    CHECK_THROWS_AS(fixture.check(with_element_changed(answer, 0, row)), WrongAnswer);
  }
}

DEVICE_TEST("bench: knn's check holds across the reference's chunks, with ties, padding and each option") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* knn = benchmark_named("knn");
  for (const auto& [shape, switches] :
       {std::pair{Sizes{12, 2100, 2, 1, 40}, Names{"exclude-self", "backward"}},
        std::pair{Sizes{12, 2100, 2, 2, 3}, Names{"inner-product", "backward"}},
        std::pair{Sizes{9, 9, 2, 3, 4}, Names{"self", "exclude-self"}}}) {
    const Case c{knn, "custom", shape, "zero-rows", f32, switches};
    INFO(full_label(c));
    const Fixture fixture = knn->set_up(c, *machine);
    const Tensors answer = fixture.answer();
    CHECK_NOTHROW(fixture.check(answer));
    CHECK_THROWS_AS(fixture.check(with_element_changed(answer, 0, -1)), WrongAnswer);
  }
}

DEVICE_TEST("bench: kmeans counts only the steps that move a centre") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* kmeans = benchmark_named("kmeans");
  const Fixture fixture = kmeans->set_up({kmeans, "custom", {50, 1, 4}, "normal", f32, {}}, *machine);
  CHECK(fixture.note == "steps: 1, searches: 2");
  CHECK(fixture.work.amount == 2 * 2 * 50 * 4);
}

DEVICE_TEST("bench: head's check notices a softmax that is slightly off") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* head = benchmark_named("head");
  const Fixture fixture = head->set_up({head, "custom", {4, 8, 3000}, "normal", bf16, {}}, *machine);
  Tensors answer = fixture.answer();
  CHECK_NOTHROW(fixture.check(answer));
  answer[2] = where(abs(answer[2]) < 1e-3, answer[2] * 1.05, answer[2]);
  CHECK_THROWS_AS(fixture.check(answer), WrongAnswer);
}

DEVICE_TEST("bench: moe checks the gradients of each activation and layout, and of unused experts") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  for (const Names& switches : {Names{"geglu"}, Names{"transposed"}, Names{"squared-relu", "transposed"}}) {
    const Fixture fixture = moe_fixture(*machine, {2, 8, 8, 7, 2}, "even", switches);
    REQUIRE(fixture.group_sizes.back() == 0);
    const Tensors answer = fixture.answer();
    CHECK_NOTHROW(fixture.check(answer));
    CHECK_THROWS_AS(fixture.check(with_element_changed(answer, 3, -1)), WrongAnswer);
    Tensors transposed = answer;
    transposed[4] = answer[4].transpose(1, 2);
    CHECK_THROWS_AS(fixture.check(transposed), WrongAnswer);
  }
}

DEVICE_TEST("bench: moe's router draws experts evenly, or with weight 1 / (g + 1), without repeats") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const auto expect_loads = [&](const std::string& variant, std::int64_t choices, const Tensor& expected) {
    const Fixture fixture = moe_fixture(*machine, {33000, 3, 1, 3, choices}, variant, {"forward"});
    CHECK_NOTHROW(assert_close(tensor(fixture.group_sizes).to(f64), expected, {.atol = 400}));
    CHECK(fixture.work.amount == choices * 33000 * 2 * 3 * 3);
  };
  expect_loads("even", 1, tensor({11000., 11000., 11000.}));
  expect_loads("skewed", 1, tensor({18000., 9000., 6000.}));
  expect_loads("skewed", 2, tensor({28750., 21800., 15450.}));
}

CPU_TEST("bench: moe's decoding counts the bytes of the chosen experts alone") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Fixture fixture = moe_fixture(*machine, {1, 8, 5, 7, 2}, "even", {"forward"});
  CHECK(fixture.group_sizes == Sizes{1, 1, 0, 0, 0, 0, 0});
  CHECK(fixture.work.amount == sizeof(float) * 2 * 3 * 8 * 5);
}

DEVICE_TEST("bench: attention counts the pairs that the mask leaves, and a layer's memory its inputs") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* attention = benchmark_named("attention");
  const auto fixture = [&](const std::string& variant, const Names& switches) {
    return attention->set_up({attention, "custom", {2, 3, 500, 4, 2, 8}, variant, f32, switches}, *machine);
  };
  CHECK(fixture("full", {"forward"}).work.amount == 4 * 2 * 1500 * 4 * 8);
  const Fixture causal = fixture("causal", {});
  CHECK(causal.work.amount == 14 * 2 * (498 + 499 + 500) * 4 * 8);
  CHECK_NOTHROW(causal.check(causal.answer()));
  // The keys and values, and their gradients.
  CHECK(causal.passes[0].memory.value_or(Memory{}).peak > 4 * sizeof(float) * 2 * 500 * 2 * 8);
}

DEVICE_TEST("bench: the indexer counts the products inside its windows, or all for its scores") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* indexer = benchmark_named("indexer");
  const auto flops = [&](const std::string& variant, const Names& switches) {
    return indexer->set_up({indexer, "custom", {2, 3, 50, 4, 8, 5}, variant, f32, switches}, *machine)
        .work.amount;
  };
  CHECK(flops("topk", {}) == 2 * 2 * (48 + 49 + 50) * 4 * 8);
  CHECK(flops("scores", {"forward"}) == 2 * 2 * 3 * 50 * 4 * 8);
  CHECK(flops("scores", {}) == 6 * 2 * 3 * 50 * 4 * 8);
}

DEVICE_TEST("bench: sparse_attention counts no padding, and backward alone keeps no gradient") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* sparse = benchmark_named("sparse_attention");
  const auto fixture = [&](const std::string& variant, const Names& switches) {
    return sparse->set_up({sparse, "custom", {1, 5, 5, 4, 2, 8, 6, 3}, variant, bf16, switches}, *machine);
  };
  constexpr int kPairFlops = 2 * 4 * (8 + 6);
  constexpr int kPairs = 1 + 2 + 3 + 3 + 3;
  CHECK(fixture("shuffled", {"forward"}).work.amount == kPairs * kPairFlops);
  CHECK(fixture("one-key", {}).work.amount == 3.5 * 5 * 3 * kPairFlops);
  const Fixture backward = fixture("selected", {"backward"});
  CHECK(backward.work.amount == 2.5 * kPairs * kPairFlops);
  const size_t live = memory_stats(device).live_bytes;
  backward.passes[0].run();
  CHECK(memory_stats(device).live_bytes == live);
  const Tensors answer = backward.answer();
  CHECK_NOTHROW(backward.check(answer));
  for (std::size_t which = 0; which < answer.size(); ++which) {
    Tensors wrong = answer;
    wrong[which] = answer[which] * 1.03;
    CHECK_THROWS_AS(backward.check(wrong), WrongAnswer);
  }
}

DEVICE_TEST("bench: rwkv7's check passes several chunks of each variant, and notices 5% in any result") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* rwkv7 = benchmark_named("rwkv7");
  for (const std::string& variant : rwkv7->variants) {
    INFO(variant);
    const Fixture fixture = rwkv7->set_up({rwkv7, "custom", {2, 70, 1, 64}, variant, bf16, {}}, *machine);
    const Tensors answer = fixture.answer();
    CHECK_NOTHROW(fixture.check(answer));
    for (std::size_t which = 0; which < answer.size() && variant == "cached"; ++which) {
      Tensors wrong = answer;
      wrong[which] = answer[which] * 1.05;
      CHECK_THROWS_AS(fixture.check(wrong), WrongAnswer);
    }
  }
}

DEVICE_TEST("bench: rwkv7 counts the bytes that it must move, and a step's state must keep f32's digits") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* rwkv7 = benchmark_named("rwkv7");
  const auto fixture = [&](const std::string& variant, const Names& switches) {
    return rwkv7->set_up({rwkv7, "custom", {3, 1, 2, 8}, variant, bf16, switches}, *machine);
  };
  CHECK(fixture("weak", {}).work.amount == 20 * 2 * 48);
  const Fixture step = fixture("cached", {"forward"});
  CHECK(step.work.amount == (7 * 2 * 48) + (2 * 4 * 48 * 8));
  CHECK(step.floors.back().name == "copy");
  Tensors answer = step.answer();
  CHECK_NOTHROW(step.check(answer));
  answer[1] = answer[1].to(bf16).to(f32);
  CHECK_THROWS_AS(step.check(answer), WrongAnswer);
}

DEVICE_TEST("bench: each pass of step is charged with its own memory, and no other's") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* step = benchmark_named("step");
  const Fixture fixture = step->set_up({step, "custom", {64, 2, 8, 128, 1, 4}, "words", bf16, {}}, *machine);
  constexpr size_t kWeights = (2 * 256 * 64) + 64 + (2 * 64 * (3 + 64 + 8 + (2 * 8 * 128)));
  for (const Call& pass : fixture.passes) {
    INFO(pass.name);
    const Memory memory = pass.memory.value_or(Memory{});
    // A bf16 weight has an f32 master and two f32 averages.
    CHECK(memory.state >= 14 * kWeights);
    CHECK(memory.state < 16 * kWeights);
    CHECK(memory.gradients == 2 * kWeights);
    CHECK(memory.peak > memory.state + memory.gradients);
  }
}

DEVICE_TEST("bench: a model's decoding reads only the chosen experts, and goes on past its cache's end") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Benchmark* model = benchmark_named("model");
  const auto fixture = [&](std::int64_t experts, std::int64_t choices) {
    return model->set_up({model, "custom", {37, 16, 2, 2, 1, 8, experts, choices, 1, 5}, "decode", bf16, {}},
                         *machine);
  };
  constexpr int kShared = (37 * 16) + 16 + (2 * 16 * (2 + 16 + 8 + 8 + 16));
  constexpr int kExpert = 2 * 3 * 8 * 16;
  CHECK(fixture(5, 2).work.amount == 2 * (kShared + (2 * 5 * 16) + (2 * kExpert)));
  const Fixture llama = fixture(1, 1);
  CHECK(llama.work.amount == 2 * (kShared + kExpert));
  for (int token = 0; token < 300; ++token) llama.passes[0].run();
  CHECK_NOTHROW(llama.check(llama.answer()));
}

CPU_TEST("bench: the peak resident size counts memory that was touched and freed since its reset") {
  constexpr std::size_t kBytes = std::size_t{64} << 20U;
  empty_cache(device);
  reset_peak_resident_bytes();
  const std::size_t before = peak_resident_bytes();
  CHECK(ones({kBytes}, {.dtype = u8}).numel() == kBytes);
  empty_cache(device);
  CHECK(peak_resident_bytes() > before + (kBytes / 2));
}

CPU_TEST("bench: step's batches differ, have skewed bytes, and target the next byte") {
  const std::vector<Batch> batches = draw_batches(32, 128, device);
  const auto& [inputs, targets] = batches.front();
  expect_exact(inputs.slice(1, 1, 128), targets.slice(1, 0, 127));
  CHECK(sum(inputs != batches.back().inputs).item<std::int64_t>() > 2000);
  CHECK(sum(inputs == 0).item<std::int64_t>() > 5 * sum(inputs == 63).item<std::int64_t>());
}

CPU_TEST("bench: each variant of nearest has data of its own") {
  const Clouds normal_points{.x = randn({500, 4}), .y = randn({500, 4})};
  const auto points_of = [&](const std::string& variant) {
    const Clouds clouds = make_variant(variant, {.x = normal_points.x.clone(), .y = normal_points.y.clone()});
    return cat({clouds.x, clouds.y}, 0);
  };
  for (const std::string& variant : benchmark_named("nearest")->variants) {
    INFO(variant);
    const auto changes = sum(points_of(variant) != points_of("normal")).item<std::int64_t>();
    CHECK((changes == 0) == (variant == "normal"));
  }
  const auto first_feature = points_of("one-ulp").select(1, 0).to_vector<float>();
  const auto [smallest, largest] = std::ranges::minmax(first_feature);
  CHECK(std::nextafter(smallest, largest) == std::nextafter(largest, smallest));
  CHECK(smallest < largest);
}

CPU_TEST("bench: gmm assigns rows evenly, or with weight 1 / (g + 1)") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const auto sizes = [&](const std::string& variant) {
    const Sizes drawn = gmm_fixture(*machine, {3, 33000, 1, 1}, variant).group_sizes;
    CHECK(std::reduce(drawn.begin(), drawn.end()) == 33000);
    return tensor(drawn).to(f64);
  };
  CHECK_NOTHROW(assert_close(sizes("even"), tensor({11000., 11000., 11000.}), {.atol = 400}));
  CHECK_NOTHROW(assert_close(sizes("skewed"), tensor({18000., 9000., 6000.}), {.atol = 400}));
}

CPU_TEST("bench: random shapes keep to their bounds, and follow the seed") {
  const Selection selection{.benchmark = benchmark_named("gmm"), .random_shapes = 500, .dtypes = {f32}};
  const std::vector<Case> cases = cases_of(selection);
  CHECK(cases.size() == 500);
  CHECK(std::ranges::count(cases, "skewed", &Case::variant) == 250);
  CHECK(cases == cases_of(selection));
  CHECK(cases != cases_of(selection, 1));
  for (const Case& c : cases) {
    INFO(full_label(c));
    const auto [groups, rows, k, n] = std::tie(c.shape[0], c.shape[1], c.shape[2], c.shape[3]);
    CHECK((groups >= 4 && groups <= 256));
    CHECK((rows >= 4 * groups && rows <= 4096 * groups));
    for (const std::int64_t width : {k, n}) CHECK((width >= 256 && width <= 8192 && width % 8 == 0));
    CHECK(2 * sizeof(float) * ((rows * k) + (rows * n) + (groups * k * n)) <= 16'000'000'000);
  }
}

CPU_TEST("bench: calls are interleaved after a warm-up, and each gets its median") {
  std::vector<double> scripted{3, 50, 1, 2, 4, 1000};
  int turns = 0;
  const TimedCall counted = [&] { return ++turns; };
  const TimedCall noisy = [&] {
    CHECK(std::abs(turns + std::ssize(scripted) - 6) <= 1);
    const double next = scripted.back();
    scripted.pop_back();
    return next;
  };
  CHECK(time_interleaved({noisy, counted}, {.min_rounds = 5, .target_seconds = 0}).microseconds ==
        std::vector<double>{3, 4});
  CHECK(time_interleaved({[] { return 1e6; }}, {.min_rounds = 2, .target_seconds = 6.5}).rounds == 7);
  CHECK(time_interleaved({[] { return 0; }}, {}).rounds == 201);
  CHECK(time_interleaved({[] { return 0; }}, {.min_rounds = 2, .target_seconds = 6.5}, 1).rounds == 7);
}

CPU_TEST("bench: a repeated call is timed by the later half of its turn") {
  const auto time_of = [](const std::vector<double>& scripted, double seconds) {
    std::size_t calls = 0;
    const double time = time_repeatedly([&] { return scripted.at(calls++); }, seconds);
    CHECK(calls == scripted.size());
    return time;
  };
  CHECK(time_of({300, 300, 300, 20, 70, 30}, 1e-3) == 30);
  CHECK(time_of({900, 200}, 1e-3) == 200);
  CHECK(time_of({5000}, 1e-3) == 5000);
  CHECK(time_of({7}, 0) == 7);
  CHECK(time_repeatedly([] { return 0; }, 1e-3) == 0);
}

DEVICE_TEST("bench: the dense floor multiplies row-major and column-major matrices") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  for (const DType dtype : {bf16, f16, f32}) {
    const Options data{.dtype = dtype, .device = device};
    for (const Tensor& left : {randn({24, 40}, data), randn({40, 24}, data).transpose(0, 1)}) {
      for (const Tensor& right : {randn({40, 56}, data), randn({56, 40}, data).transpose(0, 1)}) {
        CHECK(error_ratio(machine->gemm({left, right, dtype}), matmul(left, right)) < 0.01);
        CHECK(error_ratio(machine->gemm({left, right, f32, true}), matmul(left, right)) < 0.01);
      }
    }
  }
}

DEVICE_TEST("bench: the memory floors write all that they should, and nothing else") {
  const std::unique_ptr<Machine> machine = machine_for(device);
  const Tensor source = randn({200'004}, {.device = device});
  const Tensor destination = zeros_like(source);
  machine->copy(source, destination);
  machine->read_write({source, source.slice(0, 0, 5000), destination.slice(0, 0, 100'004)});
  expect_exact(destination.slice(0, 0, 100'004), zeros({100'004}));
  expect_exact(destination.slice(0, 100'004, 200'004), source.slice(0, 100'004, 200'004));
}

}  // namespace
}  // namespace backreel::testing

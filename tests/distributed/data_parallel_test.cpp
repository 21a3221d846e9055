#include <unistd.h>

#include "tests/distributed/ranks_testing.h"

namespace backreel::testing {
namespace {

Tensor parameter(const Shape& shape, Device device, DType dtype = f32) {
  return randn(shape, {.dtype = dtype, .device = device, .requires_grad = true});
}

// Its gradient is `slope` at every element.
Tensor line(const Tensor& x, double slope) { return sum(x.to(f32)) * slope; }

// Of 1, 2, ... up to the number of ranks.
double mean_number(const Communicator& ranks) { return (ranks.size() + 1) / 2.0; }

void expect_gradient(const Tensor& x, double value, Where where = Where::current()) {
  REQUIRE(x.grad().defined());
  // It has come through an f32 loss, and is no finer than that.
  expect_rounded(x.dtype() == f64 ? x.grad().to(f32) : x.grad(), full(x.shape(), value, {.dtype = f64}),
                 where);
}

// Passes x through, and calls `probe` when backward comes by.
Tensor probed(const Tensor& x, const std::function<void()>& probe) {
  return record("probe", {x}, x.detach(), [probe](const Tensor& grad) { return probe(), Tensors{grad}; });
}

RANKS_TEST("DataParallel: starts every rank from the first one's parameters") {
  const Tensors parameters{parameter({5, 3}, device), parameter({7}, device, bf16), parameter({0}, device),
                           randn({3, 4}, {.device = device}).transpose(0, 1).set_requires_grad(),
                           randint(0, 100, {4}, {.device = device})};
  Tensors first_ranks;
  for (const Tensor& one : parameters) first_ranks.push_back(ranks.all_gather(one.detach()).select(0, 0));
  const DataParallel parallel(ranks, parameters);
  for (size_t i = 0; i < parameters.size(); ++i) expect_same_bits(parameters[i].detach(), first_ranks[i]);
}

RANKS_TEST("DataParallel: weights by share, in any dtype and with any bucket size") {
  const double number = ranks.rank() + 1;
  for (const size_t bucket_bytes : {0, 100, 1 << 30}) {
    Tensors parameters{parameter({3}, device),          parameter({300, 200}, device),
                       parameter({0}, device),          parameter({5}, device, f16),
                       parameter({}, device, f64),      parameter({9}, device, bf16),
                       parameter({2, 2}, device, bf16), parameter({4}, device)};
    parameters[6].set_grad_dtype(f32);
    DataParallel parallel(ranks, parameters, {.share = number, .bucket_bytes = bucket_bytes});
    const Tensor input = parameter({2}, device);
    Tensor loss = line(input, 1);
    // Multiples of the total share keep every term whole.
    const double total = mean_number(ranks) * ranks.size();
    for (double i = 1; const Tensor& one : parameters) loss = loss + line(one, total * number * i++);
    parallel.backward(loss);

    const double squares = total * ((2 * ranks.size()) + 1) / 3;
    for (double i = 1; const Tensor& one : parameters) {
      expect_gradient(one, squares * i++);
      expect_same_on_all(ranks, one.grad());
    }
    CHECK(parameters[5].grad().dtype() == bf16);
    CHECK(parameters[6].grad().dtype() == f32);
    expect_gradient(input, 1);
  }
}

RANKS_TEST("DataParallel: a parameter that is used in slices is sent once they are all in") {
  const Tensor fused = parameter({3, 4}, device, bf16);
  DataParallel parallel(ranks, {fused}, {.bucket_bytes = 1});
  const double slope = ranks.size() * (ranks.rank() + 1);
  Tensor loss = line(fused.select(0, 0), slope);
  for (const int64_t row : {1, 2}) loss = loss + line(fused.select(0, row), slope);
  parallel.backward(loss);
  expect_gradient(fused, ranks.size() * mean_number(ranks));
}

RANKS_TEST("DataParallel: a gradient that a rank lacks is zero, and one that all lack stays undefined") {
  const Tensor on_last = parameter({4}, device);
  const Tensor unused = parameter({4}, device);
  const Tensor withheld = parameter({4}, device);
  const Tensor frozen = randn({4}, {.device = device});
  DataParallel parallel(ranks, {on_last, unused, withheld, frozen}, {.bucket_bytes = 1});

  const Tensor nothing_back =
      record("withhold", {withheld}, withheld.detach(), [](const Tensor&) { return Tensors(1); });
  const bool is_last = ranks.rank() == ranks.size() - 1;
  // The other ranks' losses are not even tracked.
  parallel.backward(is_last ? sum(on_last + nothing_back + frozen) : zeros({}, {.device = device}));
  expect_gradient(on_last, 1.0 / ranks.size());
  for (const Tensor& one : {unused, withheld, frozen}) CHECK_FALSE(one.grad().defined());
}

RANKS_TEST("DataParallel: the ranks' tapes may reach the parameters in different orders") {
  Tensors parameters;
  for (int i = 0; i < 6; ++i) parameters.push_back(parameter({20000}, device));
  DataParallel parallel(ranks, parameters, {.bucket_bytes = 1});
  Tensor loss = zeros({}, {.device = device});
  for (int place = 0; place < 6; ++place) {
    const int i = (place + (2 * ranks.rank())) % 6;
    loss = loss + line(parameters[i], (i + 1.0) * (ranks.rank() + 1));
  }
  parallel.backward(loss);
  for (int i = 0; i < 6; ++i) expect_gradient(parameters[i], (i + 1) * mean_number(ranks));
}

RANKS_TEST("DataParallel: a gradient waits for its last use, and shares memory with no other") {
  const Tensor tied = parameter({6}, device);
  const Tensor twin = parameter({6}, device);
  const Tensor scalar = parameter({}, device);
  DataParallel parallel(ranks, {tied, twin, scalar}, {.bucket_bytes = 1});
  const Tensor early = checkpoint([&](const Tensors&) { return tied * 2.0; }, {});
  const Tensor slopes = full({6}, ranks.rank() + 1, {.device = device});
  parallel.backward(sum((early + (tied + twin)) * slopes));
  expect_gradient(tied, 3 * mean_number(ranks));
  expect_gradient(twin, mean_number(ranks));
  parallel.backward(scalar);
  expect_gradient(scalar, 1);
}

RANKS_TEST("DataParallel: averages what earlier passes have accumulated") {
  const double number = ranks.rank() + 1;
  Tensor x = parameter({5}, device);
  const Tensor earlier_only = parameter({5}, device);
  DataParallel parallel(ranks, {x, earlier_only});
  const int calls = calls_for(device).started;
  line(x, number).backward();
  line(x + earlier_only, 2 * number).backward();
  CHECK(calls_for(device).started == calls);

  const Tensor held = x.grad();
  const Tensor loss = line(x, 4 * number);
  parallel.backward(loss, {.retain_tape = true});
  expect_gradient(x, 7 * mean_number(ranks));
  expect_gradient(earlier_only, 2 * mean_number(ranks));
  expect_values(held, std::vector<double>(5, 3 * number));
  parallel.backward(loss);
  expect_gradient(x, 11 * mean_number(ranks));

  x.clear_grad();
  line(x, number).backward();
  parallel.average_gradients();
  expect_gradient(x, mean_number(ranks));
}

RANKS_TEST("DataParallel: the first bucket is sent before backward ends, whatever the parameters' order") {
  const Tensor first_layer = parameter({64, 64}, device);
  const Tensor last_layer = parameter({64, 4096}, device);
  for (const Tensors& parameters : {Tensors{first_layer, last_layer}, Tensors{last_layer, first_layer}}) {
    DataParallel parallel(ranks, parameters, {.bucket_bytes = 1 << 20});
    const Calls before = calls_for(device);
    std::vector<int> started;
    const auto count = [&] { started.push_back(calls_for(device).started - before.started); };
    const Tensor hidden = probed(matmul(randn({8, 64}, {.device = device}), first_layer), count);
    parallel.backward(sum(probed(matmul(hidden, last_layer), count)));
    count();
    CHECK(started == std::vector{0, 1, 2});
    for (Tensor one : parameters) one.clear_grad();
  }
}

CPU_RANKS_TEST("DataParallel: a bucket arrives while backward goes on") {
  const Tensor first_layer = parameter({3}, device);
  const Tensor last_layer = parameter({1 << 18}, device);
  DataParallel parallel(ranks, {first_layer, last_layer});
  const int before = calls_for(device).gathering;
  bool has_arrived = false;
  Tensor hidden = first_layer;
  // Each record gives the slower ranks some time, for as long as they need it.
  for (int i = 0; i < 2000; ++i) {
    hidden = probed(hidden, [&] {
      has_arrived = calls_for(device).gathering > before;
      if (!has_arrived) usleep(10'000);
    });
  }
  const Tensor early = sum(hidden);
  parallel.backward(early + sum(last_layer));
  CHECK(has_arrived);
}

RANKS_TEST("DataParallel: backward may call collectives of its own, in a recomputation too") {
  const Tensor first_layer = parameter({3}, device);
  const Tensor last_layer = parameter({1 << 20}, device);
  DataParallel parallel(ranks, {first_layer, last_layer});
  const Function count_ranks = [&](const Tensors& inputs) {
    const Tensor count = ones({}, {.device = device});
    ranks.all_reduce(count);
    return inputs[0] * count;
  };
  const Tensor early = sum(checkpoint(count_ranks, {first_layer}));
  parallel.backward(early + line(last_layer, ranks.rank() + 1));
  expect_gradient(first_layer, ranks.size());
  expect_gradient(last_layer, mean_number(ranks));
}

CPU_RANKS_TEST("DataParallel: such a call may come when the ranks have sent different buckets") {
  const Tensor on_first = parameter({3}, device);
  const Tensor on_all = parameter({3}, device);
  DataParallel parallel(ranks, {on_first, on_all}, {.bucket_bytes = 1});
  const Tensor count = ones({});
  // The other ranks have nothing to wait for, and send its zeros at once.
  const Tensor earliest = sum(on_all);
  const Tensor input = ranks.rank() == 0 ? earliest + sum(on_first) : earliest;
  parallel.backward(probed(input * 2.0, [&] { ranks.all_reduce(count); }));
  expect_values(count, {static_cast<double>(ranks.size())});
  expect_gradient(on_first, 2.0 / ranks.size());
}

RANKS_TEST("DataParallel: backward is a plain one and an average, for other leaves and 16-bit losses too") {
  const double number = ranks.rank() + 1;
  for (const DType dtype : kFloats) {
    const Tensor x = parameter({3}, device);
    const Tensor y = parameter({3}, device);
    DataParallel of_x(ranks, {x});
    DataParallel of_y(ranks, {y});
    of_x.backward(line(x + y, number).to(dtype));
    expect_gradient(x, mean_number(ranks));
    expect_gradient(y, number);
    of_y.average_gradients();
    expect_gradient(y, mean_number(ranks));
  }
}

RANKS_TEST("DataParallel: a 16-bit parameter's average is rounded once") {
  const Tensor x = parameter({ranks.size()}, device, bf16);
  DataParallel parallel(ranks, {x}, {.share = ranks.rank() == 0 && ranks.size() == 3 ? 2.0 : 1.0});
  // With three ranks the terms are 256, 1 and 1, and 256 + 1 would round back to 256.
  parallel.backward(line(x, ranks.rank() == 0 ? 512 : 4));
  if (ranks.size() <= 3) expect_values(x.grad().select(0, -1), {ranks.size() == 1 ? 512.0 : 258.0});
}

RANKS_TEST("DataParallel: many passes add up in f32, also where the ranks differ in what came before") {
  const Tensor x = parameter({3}, device, bf16);
  DataParallel parallel(ranks, {x});
  const Tensor dy = full({3}, 128.0 * ranks.size(), x.options());
  for (int pass = 0; pass < 2 && ranks.rank() == 0; ++pass) x.backward(dy);
  for (int pass = 0; pass < 20; ++pass) parallel.backward(sum(x.to(f32)) * 0.5);
  expect_same_bits(x.grad(), full({3}, 266, x.options()));
}

RANKS_TEST("DataParallel: shares may change, and a rank without one adds nothing [several]") {
  Tensor x = parameter({3}, device);
  DataParallel parallel(ranks, {x});
  const bool is_last = ranks.rank() == ranks.size() - 1;
  const Function pass = capture(device, [&](const Tensors&) { return parallel.backward(sum(x)), Tensor{}; });
  pass({});
  x.clear_grad();
  parallel.set_share(is_last ? 5 : 0);
  if (device.is_cuda()) EXPECT_ERROR(pass({}), "the shares have changed");
  parallel.backward(line(x, is_last ? 7 : kNan));
  expect_gradient(x, 7);
}

RANKS_TEST("DataParallel: a captured step accumulates and skips parameters as an eager one does") {
  const auto train = [&](bool captured) {
    manual_seed(ranks.rank());
    const Tensors parameters{parameter({4}, device), parameter({4}, device), parameter({4}, device)};
    DataParallel parallel(ranks, parameters, {.share = ranks.rank() + 1.0, .bucket_bytes = 1});
    AdamW optimizer(parameters, {.lr = 0.1});
    Function step = [&](const Tensors& batch) {
      sum(sin(parameters[0] * batch[0])).backward();
      parallel.backward(sum(cos(parameters[ranks.rank() == 0 ? 1 : 0] * batch[0])));
      optimizer.step();
      optimizer.zero_grad();
      return Tensor{};
    };
    if (captured) step = capture(device, step);
    const Tensor unused = parameters[2].detach().clone();
    for (int i = 0; i < 5; ++i) step({randn({4}).to(device)});
    expect_same_bits(parameters[2].detach(), unused);
    return stack(parameters).detach();
  };
  const Tensor eager = train(false);
  const int calls = calls_for(device).started;
  expect_same_bits(train(true), eager);
  CHECK(calls_for(device).started > calls);
  expect_same_on_all(ranks, eager);
}

RANKS_TEST("DataParallel: names the first difference between the ranks [several]") {
  const bool is_last = ranks.rank() == ranks.size() - 1;
  const std::string for_last = " for rank " + std::to_string(ranks.size() - 1);
  const std::string place = device.is_cpu() ? " on the CPU" : " on a GPU";
  const Tensor a = parameter({2}, device);
  Tensor b = parameter({2, 3}, device);
  const Tensor own_values = a.detach().clone();
  const auto error_if_last_has = [&](const Tensors& its) {
    return error_from([&] { const DataParallel parallel(ranks, is_last ? its : Tensors{a, b}); });
  };
  expect_contains(error_if_last_has({a, parameter({3, 2}, device), parameter({1}, device)}),
                  "parameter 1 is f32[2,3]" + place + " for rank 0, and f32[3,2]" + place + for_last);
  expect_contains(error_if_last_has({parameter({2}, device, bf16), b}), "and bf16[2]" + place + for_last);
  expect_contains(error_if_last_has({a}), "and missing" + for_last + ". They have 2 and 1 parameters");
  expect_contains(error_if_last_has({a, b, parameter({1}, device)}), "parameter 2 is missing for rank 0");
  expect_contains(error_if_last_has({}), "They have 2 and 0 parameters");
  expect_contains(error_if_last_has({a, b.detach()}), "(untracked)" + for_last);
  EXPECT_ERROR(DataParallel(ranks, {a}, {.bucket_bytes = is_last ? 5 : 6}), "rank 0 has 6 and rank");
  EXPECT_ERROR(DataParallel(ranks, {a}, {.share = is_last ? -1.0 : 1.0}), "or more, but is -1 on rank");
  expect_same_bits(a.detach(), own_values);

  DataParallel parallel(ranks, {a, b});
  DataParallel other(ranks, {a, b});
  EXPECT_ERROR((is_last ? other : parallel).backward(sum(a)), "every rank must make the same call");
  b.set_requires_grad(!is_last);
  EXPECT_ERROR(parallel.backward(sum(a)), "(untracked)" + for_last);
  CHECK_FALSE(a.grad().defined());
  b.set_requires_grad(false);
  parallel.backward(sum(a));
  expect_gradient(a, 1);
}

RANKS_TEST("DataParallel: refuses bad arguments, and can go on") {
  const Tensor x = parameter({2}, device);
  EXPECT_ERROR(DataParallel(ranks, {}), "there must be a parameter");
  EXPECT_ERROR(DataParallel(ranks, {x, x}), "repeats parameter 0");
  EXPECT_ERROR(DataParallel(ranks, {x * 2.0}), "not a leaf");
  EXPECT_ERROR(DataParallel(ranks, {x, Tensor{}}), "parameter 1 is undefined");
  for (const double share : {-1.0, kNan, kInf}) {
    EXPECT_ERROR(DataParallel(ranks, {x}, {.share = share}), "share must be finite and 0 or more");
  }
  EXPECT_ERROR(DataParallel(ranks, {x}, {.share = 0}), "some rank's share must be above 0");
  if (device.is_cuda()) EXPECT_ERROR(DataParallel(ranks, {x, parameter({2}, Device::cpu())}), "device");

  DataParallel parallel(ranks, {x});
  EXPECT_ERROR(parallel.backward({}), "the loss");
  EXPECT_ERROR(parallel.backward(x), "the loss must have one element");
  EXPECT_ERROR(parallel.backward(sum(x).detach()), "no rank's loss is tracked");
  const Tensor loss = sum(x * 3.0);
  parallel.backward(loss);
  EXPECT_ERROR(parallel.backward(loss), "an earlier backward has already run");
  parallel.average_gradients();
  expect_gradient(x, 3);
  Tensor(x).set_requires_grad(false);
  EXPECT_ERROR(parallel.average_gradients(), "is untracked but has a gradient");
}

RANKS_TEST(
    "DataParallel: a single rank goes on after a pass that fails half-way, with its gradients intact") {
  const Communicator single = ranks.size() == 1 ? ranks : Communicator::self();
  const Tensor first_layer = parameter({3}, device);
  const Tensor last_layer = parameter({3}, device);
  DataParallel parallel(single, {first_layer, last_layer}, {.bucket_bytes = 1});
  line(last_layer, 5).backward();
  const Function fails = [&](const Tensors&) {
    const Tensor early = sum(probed(first_layer, [] { throw Error("no luck"); }));
    return parallel.backward(early + sum(last_layer)), Tensor{};
  };
  EXPECT_ERROR(fails({}), "no luck");
  EXPECT_ERROR(capture(device, fails)({}), "no luck");
  expect_gradient(last_layer, 5);
  parallel.backward(sum(first_layer + last_layer));
  expect_gradient(last_layer, 6);
}

}  // namespace
}  // namespace backreel::testing

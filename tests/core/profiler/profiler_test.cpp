#include <nlohmann/json.hpp>

#include <algorithm>
#include <thread>

#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

OpProfile row_of(const Profile& profile, std::string_view name, bool backward = false) {
  const auto found = std::ranges::find_if(
      profile.ops(), [&](const OpProfile& op) { return op.name == name && op.backward == backward; });
  return found == profile.ops().end() ? OpProfile{} : *found;
}

DEVICE_TEST("profiler: counts calls and bytes by op, and backward under its op's name") {
  const Tensor x = leaf(normal({50, 20}, device));
  const Tensor bias = normal({20}, device);
  static_cast<void>(exp(x));
  Profiler profiler;
  mse_loss(exp(exp(x + bias)), x).backward();
  const Profile profile = profiler.stop();
  static_cast<void>(exp(x));

  for (const Profile& same : {profile, profiler.stop()}) {
    const OpProfile forward = row_of(same, "exp");
    CHECK(forward.calls == 2);
    CHECK(forward.bytes == 2 * 2 * 4000);
    CHECK(forward.host_seconds > 0);
    CHECK(forward.device_seconds > 0);
  }
  CHECK(row_of(profile, "exp", true).calls == 2);
  CHECK(row_of(profile, "exp", true).device_seconds > 0);
  CHECK(row_of(profile, "add").bytes == (2 * 4000) + 80);
  CHECK(row_of(profile, "backward").calls == 1);
  CHECK(row_of(profile, "mse_loss").calls == 1);
  CHECK(row_of(profile, "square").calls == 0);
  CHECK(std::ranges::is_sorted(profile.ops(), std::greater{}, &OpProfile::device_seconds));
  expect_contains(printed(profile), "calls     host ms   device ms");
  expect_contains(printed(profile), "\nexp backward ");
}

DEVICE_TEST("profiler: a gather is credited with the elements that it indexes, however large the table") {
  for (const int64_t rows : {100, 1000}) {
    const Tensor table = leaf(normal({rows, 8}, device));
    const Tensor ids = integers({3, 1, 3}, device);
    const Tensor cells = ids.reshape({3, 1}).expand({3, 8}).contiguous();
    Profiler profiler;
    const Tensor picked = embedding(ids, table);
    index_select(table, 0, ids);
    gather(table, 0, cells);
    topk(table, 3, {.dim = 0});
    exp(table.slice(0, 5, 8));
    picked.backward(ones_like(picked));
    const Profile profile = profiler.stop();

    constexpr int64_t kPicked = int64_t{3} * 8 * 4;
    constexpr int64_t kIds = int64_t{3} * 8;
    const int64_t whole = rows * 8 * 4;
    CHECK(row_of(profile, "embedding").bytes == kIds + (2 * kPicked));
    CHECK(row_of(profile, "index_select").bytes == kIds + (2 * kPicked));
    CHECK(row_of(profile, "gather").bytes == (8 * kIds) + (2 * kPicked));
    CHECK(row_of(profile, "topk").bytes == whole + (16 * kIds) + (2 * kPicked));
    CHECK(row_of(profile, "exp").bytes == 2 * kPicked);
    // The gradient is filled with zeros once.
    CHECK(row_of(profile, "embedding", true).bytes <= whole + kIds + (2 * kPicked));
  }
}

DEVICE_TEST("profiler: empty groups and scores outside the windows are not credited") {
  const Tensor a = normal({3, 8}, device);
  const Tensor b = normal({4, 8, 8}, device);
  const Tensor scores = normal({1, 2, 1000, 1}, device);
  Profiler profiler;
  gmm(a, b, tensor({0, 3, 0, 0}));
  topk_selector(scores, tensor({0, 5}, {1, 2}), tensor({10, 25}, {1, 2}), 2);
  const Profile profile = profiler.stop();
  // The rest is the index arguments, which a GPU also uploads.
  CHECK(row_of(profile, "gmm").bytes >= (24 + 64 + 24) * 4);
  CHECK(row_of(profile, "gmm").bytes <= ((24 + 64 + 24) * 4) + 64);
  CHECK(row_of(profile, "topk_selector").bytes >= (30 + 4) * 4);
  CHECK(row_of(profile, "topk_selector").bytes <= ((30 + 4) * 4) + 64);
}

DEVICE_TEST("profiler: sees every thread, nests, and outlasts an error") {
  const Tensor x = normal({4}, device);
  Profiler outer;
  EXPECT_ERROR(x + normal({3}, device), "must broadcast");
  {
    Profiler inner;
    std::thread([&] { static_cast<void>(sin(x)); }).join();
    CHECK(row_of(inner.stop(), "sin").calls == 1);
  }
  static_cast<void>(sin(x));
  const Profile profile = outer.stop();
  CHECK(row_of(profile, "sin").calls == 2);
  CHECK(row_of(profile, "add").calls == 1);
}

DEVICE_TEST("profiler: the trace is JSON in which spans nest, whatever an op is called") {
  const std::string valid = "my \"op\"\\\n\x01é";
  const std::string name = valid + "\ufffd\ufffd\ufffd";  // One for each byte that is not UTF-8.
  const Tensor x = leaf(normal({}, device));
  Profiler profiler;
  record(valid + "\xff\xe2\x82", {x}, x.detach() * 2, [](const Tensor& dy) {
    return Tensors{dy * 2};
  }).backward();
  std::ostringstream text;
  profiler.stop().write_trace(text);

  std::map<std::pair<std::string, int>, std::pair<double, double>> spans;
  const nlohmann::json trace = nlohmann::json::parse(text.str());
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    const double start = event.at("ts");
    spans[{event.at("name"), event.at("pid")}] = {start, start + event.at("dur").get<double>()};
  }
  const auto rule = spans.at({name + " backward", 1});
  const auto pass = spans.at({"backward", 1});
  CHECK(spans.at({"multiply", 1}).second <= pass.first);
  CHECK(pass.first <= rule.first);
  CHECK(rule.second <= pass.second);
  CHECK(spans.contains({name + " backward", 2}) == device.is_cuda());
}

GPU_TEST("profiler: a captured function is one row") {
  const Function step = capture(device, [](const Tensors& in) { return exp(in[0]); });
  const Tensor x = normal({4}, device);
  Profiler profiler;
  for (int i = 0; i < 3; ++i) step({x});
  const Profile profile = profiler.stop();
  CHECK(row_of(profile, "capture").calls == 1);
  CHECK(row_of(profile, "replay").calls == 3);
  CHECK(row_of(profile, "replay").device_seconds > 0);
}

}  // namespace
}  // namespace backreel::testing

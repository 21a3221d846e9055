// The trainer's flags, and the loss curves that it writes.
#include <algorithm>
#include <sstream>

#include "examples/train_language_model/loss_curve.h"
#include "examples/train_language_model/loss_files.h"
#include "tests/support/foreign_locale.h"
#include "tests/support/test_files.h"
#include "tests/support/testing.h"

namespace backreel::testing {
namespace {

using Losses = std::vector<double>;

lm::Method method_for(std::vector<const char*> arguments) {
  arguments.insert(arguments.begin(), "train_language_model");
  std::ostringstream help;
  return lm::parse_flags(static_cast<int>(arguments.size()), arguments.data(), help)
      .value_or(lm::Flags{})
      .method;
}

struct Point {
  double x = 0, y = 0;
};

std::vector<Point> curve_in(const std::string& svg) {
  constexpr std::string_view kStart = "points='";
  std::istringstream numbers(svg.substr(svg.find(kStart) + kStart.size()));
  std::vector<Point> points;
  char comma = 0;
  for (Point point; numbers >> point.x >> comma >> point.y;) points.push_back(point);
  return points;
}

// Where the label's tick lies. Its text is 4 pixels lower.
double height_of_tick(const std::string& svg, const std::string& label) {
  const size_t end = svg.find("text-anchor='end'>" + label + "<");
  REQUIRE(end != std::string::npos);
  return std::stod(svg.substr(svg.rfind("y='", end) + 3)) - 4;
}

CPU_TEST("trainer: the flags choose how a step runs") {
  CHECK(method_for({}).capture);
  CHECK(!method_for({}).recompute);
  CHECK(!method_for({"--no-capture"}).capture);
  CHECK(method_for({"--recompute"}).recompute);
  CHECK(method_for({"--recompute"}).capture);
  const TemporaryFile trace;
  CHECK(!method_for({"--profile", trace.path().c_str()}).capture);
}

CPU_TEST("trainer: the table has each step's loss, to the last bit of an f32") {
  CHECK(lm::loss_csv(Losses{5.5, 1 + 0x1p-23, 0}) == "step,loss\n1,5.5\n2,1.00000012\n3,0\n");
}

CPU_TEST("trainer: the chart puts each loss at the height of its tick") {
  const std::string svg = lm::loss_svg(Losses{4, 2.5, 1});
  const std::vector<Point> curve = curve_in(svg);
  REQUIRE(curve.size() == 3);
  CHECK(curve[0].y == doctest::Approx(height_of_tick(svg, "4.0")));
  CHECK(curve[1].y == doctest::Approx(height_of_tick(svg, "2.5")));
  CHECK(curve[2].y == doctest::Approx(height_of_tick(svg, "1.0")));
  CHECK(curve[0].y < curve[2].y);
  CHECK(curve[0].x < curve[2].x);
}

CPU_TEST("trainer: the chart holds one step, a constant loss, and a huge one") {
  for (const Losses& losses :
       {Losses{5.5}, Losses{0}, Losses(50, 2.0), Losses{5, 3e38}, Losses{2, 2 + 1e-15}}) {
    const std::vector<Point> curve = curve_in(lm::loss_svg(losses));
    CHECK(curve.size() == losses.size());
    for (const auto [x, y] : curve) CHECK((x > 0 && x < 720 && y > 0 && y < 400));
  }
}

CPU_TEST("trainer: the chart of a long run is small, and keeps a spike of one step") {
  Losses losses(100'000, 2);
  losses[54'321] = 8;
  const std::string svg = lm::loss_svg(losses);
  CHECK(svg.size() < 50'000);
  expect_contains(svg, ">100000<");
  CHECK(std::ranges::min(curve_in(svg), {}, &Point::y).y == doctest::Approx(height_of_tick(svg, "8")));
}

CPU_TEST("trainer: the files do not depend on the locale") {
  const Losses losses(2000, 1.5);
  const std::string in_own_locale = lm::loss_csv(losses) + lm::loss_svg(losses);
  const ForeignLocale locale;
  CHECK(in_own_locale == lm::loss_csv(losses) + lm::loss_svg(losses));
}

CPU_TEST("trainer: a run that diverges still writes its curve, and reports all that went wrong") {
  const auto diverge_after = [](const Losses& finite) {
    return [finite](Losses& losses) {
      losses = finite;
      throw std::runtime_error("diverged");
    };
  };
  const TemporaryFile csv;
  const TemporaryFile svg;
  lm::Flags flags;
  flags.loss_csv = csv.path();
  flags.loss_svg = svg.path();
  CHECK_THROWS_WITH(lm::train_and_write_losses(flags, diverge_after({5, 90})), "diverged");
  CHECK_THROWS_WITH(lm::train_and_write_losses(flags, diverge_after({})), "diverged");
  CHECK(csv.read() == "step,loss\n1,5\n2,90\n");
  CHECK(curve_in(svg.read()).size() == 2);

  flags.loss_csv = "no/such/folder";
  CHECK_THROWS_WITH(lm::train_and_write_losses(flags, diverge_after({5})),
                    "diverged; cannot write 'no/such/folder': No such file or directory");
  CHECK(curve_in(svg.read()).size() == 1);
}

}  // namespace
}  // namespace backreel::testing
